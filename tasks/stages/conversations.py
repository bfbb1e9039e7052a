"""Stage: put every conversation through the chat template, and refuse a run that would have nothing to learn."""

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.chat.encoder import ChatEncoder
from headrace.datasets.blocks import block_sources, laid_out
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import DataError, SettingsError, counted
from headrace.formats.conversations import is_structure
from headrace.pipeline.conversation_counts import ConversationCounts, count_conversations
from headrace.pipeline.spec import PipelineSpec, bos_and_eos
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport
from headrace.tokenizers.tokenizer import Tokenizer
from tasks.reports.description import Description, Table
from tasks.runners.stage import current_runner, stage
from tpu_jobs.objectives import OBJECTIVES

_SAMPLED_BLOCKS = 16


def has_conversations(config: RunConfig, manifest: Manifest) -> bool:
    """Preference pairs may be strings, which a few blocks tell."""
    if manifest.train.kind != "pairs" or manifest.train.columns.token_ids:
        return any(split.kind == "conversations" for _, split in manifest.splits())
    if manifest.train.has_messages:
        return True
    sources = block_sources(laid_out(manifest.train, Cache(config.cache_dir)), skip_damage=True)
    parts = (part for each in sources for part in each.read_each(range(0, len(each), len(each) // _SAMPLED_BLOCKS + 1)))
    return any(is_structure(value) for part in parts for column in part.columns for value in column)


def _count(
    config: RunConfig, split: Split, report: TokenizerReport, tokenizer: Tokenizer
) -> tuple[ConversationCounts, bool]:
    rows, options = OBJECTIVES[split.kind].rows, config.pipeline
    bos, eos = bos_and_eos(tokenizer, options.add_bos, options.add_eos)
    spec = PipelineSpec(
        split.columns,
        bos=bos,
        eos=eos,
        truncate=options.use_truncation,
        shift=not rows.one_row_a_record,
        batch_size=1,
        length=options.max_target_length,
    )
    fan_out = current_runner().fan_out("conversations", config)
    return count_conversations(split, rows, spec, report.path, Cache(config.cache_dir), fan_out)


def _require_usable(config: RunConfig, name: str, counts: ConversationCounts) -> None:
    allowed = config.checks.max_bad_fraction if config.checks.on_bad_data == "skip" else 0
    if counts.refused > allowed * counts.conversations:
        fix = f"max_bad_fraction={allowed:g} allows fewer." if allowed else "on_bad_data=skip leaves such records out."
        problem = f"In {name}, {counts.refused:,} of {counted(counts.conversations, 'conversation')} cannot be used."
        raise DataError("\n".join([f"{problem} {fix}", *counts.refusals]))
    if counts.templated and counts.completions:
        raise DataError(
            f"In {name}, conversations stand beside {counted(counts.completions, 'record')} of plain strings, which "
            "get no chat template. Write all as messages, or call the prompt's column `question`."
        )
    if counts.tally.tokens or not counts.conversations:
        return
    if long := counts.tally.cut_documents:
        raise SettingsError(
            f"Nothing in {name} would be a target: {long:,} of {counted(counts.conversations, 'conversation')} are "
            f"longer than max_target_length={config.pipeline.max_target_length}. Raise it."
        )
    raise DataError(f"Nothing in {name} would be a target: no conversation has an assistant's turn.")


def _warnings(config: RunConfig, name: str, counts: ConversationCounts) -> list[str]:
    warnings = [f"Left out: {each}." for each in counts.refusals]
    if long := counts.tally.cut_documents:
        effect = "are cut off" if config.pipeline.use_truncation else "are left out"
        warnings.append(
            f"In {name}, {long:,} of {counted(counts.conversations, 'conversation')} are longer than "
            f"max_target_length={config.pipeline.max_target_length}, and {effect}."
        )
    if counts.without_target:
        warnings.append(f"In {name}, {counted(counts.without_target, 'conversation')} have no assistant's turn.")
    return warnings


def _ending_warnings(tokenizer: Tokenizer) -> list[str]:
    if (encoder := ChatEncoder(tokenizer)).end_id is not None:
        return []
    return [
        f"The chat template ends a turn with the text {encoder.ending!r}, which is no special token of this "
        "tokenizer. Other programs will not stop there by themselves, and a message can imitate it."
    ]


@stage("conversations")
def check_conversations(config: RunConfig, manifest: Manifest, report: TokenizerReport) -> tuple[None, Description]:
    if config.pipeline.pretokenize and not manifest.train.is_plain_text:
        raise SettingsError("Conversations cannot be pretokenized. Set pretokenize=false.")
    if config.pipeline.dataset_type == "tfds" and manifest.train.kind == "conversations":
        raise SettingsError("Conversations need dataset_type=grain.")
    tokenizer = load_tokenizer(report.path)
    warnings = []
    is_cached = True
    found: dict[str, ConversationCounts] = {}
    for name, split in manifest.splits():
        if split.is_plain_text or split.columns.token_ids:
            continue
        counts = ConversationCounts()
        for number, source in enumerate(split.sources, 1):
            if source.text_column:
                continue
            of_source, was_cached = _count(config, split.replace(sources=(source,)), report, tokenizer)
            _require_usable(config, f"source {number} of {name}" if len(split.sources) > 1 else name, of_source)
            counts = counts.plus(of_source)
            is_cached &= was_cached
        warnings += _warnings(config, name, counts)
        found[name] = counts
    if any(each.templated for each in found.values()):
        warnings += _ending_warnings(tokenizer)
    figures = {
        name: {
            "conversations": each.conversations,
            "targets": each.tally.tokens,
            "too_long": each.tally.cut_documents,
            "without_target": each.without_target,
            "rewritten": each.rewritten,
        }
        for name, each in found.items()
    }
    heads = ("Split", "Conversations", "Target tokens", "Longer than a row", "Without a target", "Rewritten")
    table = Table(heads, [(name, *each.values()) for name, each in figures.items()])
    first = next(iter(figures.values()))
    headline = f"{counted(first['conversations'], 'conversation')} with {counted(first['targets'], 'target token')}"
    if first["rewritten"]:
        headline += f"; {first['rewritten']:,} rewritten, so that the template loses no thoughts or system message"
    return None, Description(headline, first, is_cached, [table], warnings)
