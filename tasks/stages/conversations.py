"""Stage: put every conversation through the chat template, and refuse a run that would have nothing to learn."""

from typing import Any

from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.chat.encoder import ChatEncoder
from headrace.datasets.blocks import block_sources, laid_out
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import DataError, SettingsError, counted
from headrace.formats.conversations import is_structure
from headrace.pipeline.conversation_counts import Census, census_of
from headrace.pipeline.spec import PipelineSpec
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport
from headrace.tokenizers.tokenizer import Tokenizer
from tasks.reports.description import Description, Table
from tasks.runners.stage import current_runner, stage
from tpu_jobs.objectives import objective_for

_SAMPLED_BLOCKS = 16


def has_conversations(config: RunConfig, manifest: Manifest) -> bool:
    """Preference pairs may be strings, which a few blocks tell."""
    if not config.data.use_dpo or manifest.train.columns.token_ids:
        return any(split.holds_conversations for _, split in manifest.splits())
    if manifest.train.has_messages:
        return True
    sources = block_sources(laid_out(manifest.train, Cache(config.cache_dir)), skip_damage=True)
    parts = (part for each in sources for part in each.read_each(range(0, len(each), len(each) // _SAMPLED_BLOCKS + 1)))
    return any(is_structure(value) for part in parts for column in part.columns for value in column)


def _census(config: RunConfig, split: Split, report: TokenizerReport, tokenizer: Tokenizer) -> tuple[Census, bool]:
    rows, options = objective_for(config).rows, config.pipeline
    shape: dict[str, Any] = {"batch_size": 1, "length": options.max_target_length, "shift": not rows.one_row_a_record}
    for name, wanted, id in (("bos", options.add_bos, tokenizer.bos_id), ("eos", options.add_eos, tokenizer.eos_id)):
        shape[name] = (id,) if wanted and id is not None else ()
    spec = PipelineSpec(split.columns, 0, 1, None, truncate=options.use_truncation, **shape)
    fan_out = current_runner().fan_out("conversations", config)
    return census_of(split, rows, spec, report.path, Cache(config.cache_dir), fan_out)


def _require_usable(config: RunConfig, name: str, census: Census) -> None:
    allowed = config.checks.max_bad_fraction if config.checks.on_bad_data == "skip" else 0
    if census.refused > allowed * census.conversations:
        fix = f"max_bad_fraction={allowed:g} allows fewer." if allowed else "on_bad_data=skip leaves such records out."
        problem = f"In {name}, {census.refused:,} of {counted(census.conversations, 'conversation')} cannot be used."
        raise DataError("\n".join([f"{problem} {fix}", *census.refusals]))
    if census.templated and census.completions:
        raise DataError(
            f"In {name}, conversations stand beside {counted(census.completions, 'record')} of plain strings, which "
            "get no chat template. Write all as messages, or call the prompt's column `question`."
        )
    if census.tally.tokens or not census.conversations:
        return
    if long := census.tally.cut_documents:
        raise SettingsError(
            f"Nothing in {name} would be a target: {long:,} of {counted(census.conversations, 'conversation')} are "
            f"longer than max_target_length={config.pipeline.max_target_length}. Raise it."
        )
    raise DataError(f"Nothing in {name} would be a target: no conversation has an assistant's turn.")


def _warnings(config: RunConfig, name: str, census: Census) -> list[str]:
    warnings = [f"Left out: {each}." for each in census.refusals]
    if long := census.tally.cut_documents:
        effect = "are cut off" if config.pipeline.use_truncation else "are left out"
        warnings.append(
            f"In {name}, {long:,} of {counted(census.conversations, 'conversation')} are longer than "
            f"max_target_length={config.pipeline.max_target_length}, and {effect}."
        )
    if census.without_target:
        warnings.append(f"In {name}, {counted(census.without_target, 'conversation')} have no assistant's turn.")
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
    if config.pipeline.pretokenize:
        raise SettingsError("Conversations cannot be pretokenized. Set pretokenize=false.")
    tokenizer, warnings, is_cached = load_tokenizer(report.path), [], True
    found: dict[str, Census] = {}
    for name, split in manifest.splits():
        if split.is_plain_text or split.columns.token_ids:
            continue
        census = Census()
        for number, source in enumerate(split.sources, 1):
            of_source, was_cached = _census(config, split.replace(sources=(source,)), report, tokenizer)
            _require_usable(config, f"source {number} of {name}" if len(split.sources) > 1 else name, of_source)
            census, is_cached = census.plus(of_source), is_cached and was_cached
        warnings += _warnings(config, name, census)
        found[name] = census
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
    table, counts = (
        Table(heads, [(name, *each.values()) for name, each in figures.items()]),
        next(iter(figures.values())),
    )
    headline = f"{counted(counts['conversations'], 'conversation')} with {counted(counts['targets'], 'target token')}"
    if counts["rewritten"]:
        headline += f"; {counts['rewritten']:,} rewritten, so that the template loses no thoughts or system message"
    return None, Description(headline, counts, is_cached, [table], warnings)
