"""Stages: train a tokenizer or check the given one against the data, and write the training data as token shards."""

from configs.run_config import RunConfig, setting_names
from headrace import storage
from headrace.cache import Cache
from headrace.datasets.manifest import DataKind, Manifest
from headrace.errors import SettingsError, counted, listed
from headrace.pipeline.pretokenize import pretokenize
from headrace.pipeline.tally import Tally
from headrace.schema import Role
from headrace.tokenizers.loading import load_to_compare, load_tokenizer, read_templates
from headrace.tokenizers.options import TokenizerType
from headrace.tokenizers.report import TokenizerReport
from headrace.tokenizers.tokenizer import chat_of
from headrace.tokenizers.training import require_text_survives, train_tokenizer
from tasks.reports.description import Description, Table
from tasks.runners.stage import current_runner, stage
from tasks.starting import starting_point
from tasks.starting.starting_point import PreparedData
from tpu_jobs.huggingface import sources


def needs_tokenizer(config: RunConfig, manifest: Manifest) -> bool:
    """Token ids need no tokenizer, but one that is given is kept with the model."""
    has_text = any(not split.columns.token_ids for _, split in manifest.splits())
    return has_text or bool(_of_earlier_start(config) or starting_point.tokenizer_path(config))


def _exists(path: str) -> bool:
    return bool(path and (storage.stat(path) or any(storage.list_folder(path))))


def _is_only_read_otherwise(named: str, config: RunConfig) -> bool:
    """Earlier releases took any ranks file, and the first a BOS from config.json where the tokenizer has none."""
    now, then = load_to_compare(named), load_tokenizer(config.run_folder.tokenizer)
    if now.type == TokenizerType.TIKTOKEN:
        return now.content == then.content
    return (now.content, now.eos_id, now.bos_id) == (then.content, then.eos_id, None) and then.bos_id is not None


def _has_edited_template(config: RunConfig) -> bool:
    path = config.tokenizer.chat_template_path
    if not _exists(path):
        return False
    kept = chat_of(load_tokenizer(config.run_folder.tokenizer))
    return kept.replace(**read_templates(path)) != kept


def _of_earlier_start(config: RunConfig) -> TokenizerReport | None:
    """A resumed run keeps its own tokenizer, whatever a cleared cache or a newer SentencePiece would give.
    One that is named is loaded again, so that a replaced file is noticed."""
    earlier = starting_point.record_to_resume(config)
    named = config.tokenizer.tokenizer_path
    keys = [*setting_names(Role.TOKENIZER), "special_tokens_in_text"]
    if not earlier or not starting_point.has_settings(earlier, config, keys):
        return None
    if earlier.tokenizer_fingerprint and _has_edited_template(config):
        return None
    if _exists(named) and not (earlier.tokenizer_fingerprint and _is_only_read_otherwise(named, config)):
        return None
    report = TokenizerReport.load_if_present(config.run_folder.tokenizer_report)
    folder = config.run_folder.tokenizer
    return report and report.replace(path=f"{folder}/{report.path.rpartition('/')[2]}", cached=True)


def _require_fit_for_model(config: RunConfig, report: TokenizerReport) -> None:
    location = config.model.starting_model
    run = sources.run_at(location)
    if run and run.record.tokenizer_fingerprint not in (None, report.fingerprint):
        fix = "Leave tokenizer_path unset, and it follows the model."
        raise SettingsError(f"{location} was trained with another tokenizer. {fix}")


def _typed_warning(report: TokenizerReport, rule: str) -> str:
    typed = report.typed_special_tokens
    where = (
        "The training text holds"
        if report.searched_share > 0.999
        else f"A sample of {report.searched_share:.2%} of the training text holds"
    )
    found = listed([f"{text} ({count:,})" for text, count in typed.items()], 5)
    effect = "They are spelled out as text; special_tokens_in_text=parse reads them as tokens."
    if rule == "parse":
        effect = "They are read as those tokens, by special_tokens_in_text=parse."
    return f"{where} {counted(sum(typed.values()), 'special token')}: {found}. {effect}"


def _describe(report: TokenizerReport, config: RunConfig, kind: DataKind) -> Description:
    tokenizer, options = load_tokenizer(report.path), config.pipeline
    warnings = []
    for name, wanted, id in (("bos", options.add_bos, tokenizer.bos_id), ("eos", options.add_eos, tokenizer.eos_id)):
        if wanted and id is None and kind != "conversations":  # a template adds its own
            warnings.append(f"The tokenizer has no {name.upper()} token, so none is added. Set add_{name}=false.")
    if report.documents_with_u2581 and report.type == "sentencepiece":
        documents = counted(report.documents_with_u2581, "checked document")
        warnings.append(f"SentencePiece reads U+2581 as a space; it is in {documents}.")
    elif report.documents and report.round_trip < 1:
        warnings.append(f"The tokenizer changes text: {report.round_trip:.1%} of documents survive encode and decode.")
    if report.typed_special_tokens:
        warnings.append(_typed_warning(report, tokenizer.special_tokens_in_text))
    figures = {"vocab_size", "bytes_per_token", "round_trip", "byte_fallback", "training_chars"}
    counts = report.model_dump(include=figures)
    rows = [
        ("Model file", report.path),
        ("Characters trained on", report.training_chars if report.trained else "given, not trained"),
        ("Measured on", counted(report.documents, "held-out document" if report.held_out else "training document")),
        ("Bytes a token", f"{report.bytes_per_token:.3f}"),
        ("Documents that survive a round trip", f"{report.round_trip:.2%}"),
        ("Byte-fallback tokens", f"{report.byte_fallback:.2%}"),
    ]
    headline = f"{report.type}, {report.vocab_size:,} tokens"
    headline += f", {report.bytes_per_token:.2f} bytes a token" if report.documents else ""
    return Description(headline, counts, report.cached, [Table(("", "Tokenizer"), rows)], warnings)


@stage("tokenizer")
def prepare_tokenizer(config: RunConfig, manifest: Manifest) -> tuple[TokenizerReport, Description]:
    report = _of_earlier_start(config)
    if not report:
        path = starting_point.tokenizer_path(config)
        if config.model.starting_model and not path:
            raise SettingsError(
                f"{config.model.starting_model} has no tokenizer. Give the one of its data as tokenizer_path."
            )
        given = config.tokenizer.model_copy(update={"tokenizer_path": path})
        report = train_tokenizer(manifest, given, cache_dir=config.cache_dir)
        _require_fit_for_model(config, report)
        if config.tokenizer.tokenizer_path and not starting_point.record_to_resume(config):
            require_text_survives(manifest, report, Cache(config.cache_dir))
    return report, _describe(report, config, manifest.train.kind)


@stage("pretokenize")
def write_token_shards(config: RunConfig, text: Manifest, report: TokenizerReport) -> tuple[PreparedData, Description]:
    workers, fan_out = config.checks.validation_workers, current_runner().fan_out("pretokenize", config)
    stored, tally, written = pretokenize(text, report, Cache(config.cache_dir), workers, fan_out)
    left_out = {"skipped_records": tally.skipped_records, "withheld_documents": tally.withheld_documents}
    headline = f"{tally.tokens:,} tokens in {counted(len(stored.train.shards), 'shard')}"
    description = Description(headline, {"tokens": tally.tokens, **left_out, "shards_written": written}, not written)
    return PreparedData(text, stored, report, left_out=Tally(**left_out)), description
