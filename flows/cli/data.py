"""Commands about data. None of them starts Prefect or writes into a run's folder."""

import base64
import dataclasses
import itertools
import json
import logging
import math
import re
import shlex
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators

from flows.cli.output import Output, Settings, guarded_from_pruning, load_config, run_alone
from headrace.errors import SettingsError, counted, listed
from tasks.reports.description import text_table
from tasks.runners.progress import terminal_progress

log = logging.getLogger(__name__)

_FromZero = Parameter(validator=validators.Number(gte=0))
_OTHER_FORMATS = re.compile(r"\.(parquet|jsonl?|ndjson|array_?record)\b[^/]*$", re.IGNORECASE)
# JSON allows these raw, but many readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def discover(*settings: Settings) -> Output:
    """Resolve the dataset, and list its shards."""
    from tasks.stages.discover import discover_dataset

    manifest = discover_dataset(load_config(settings))
    lines = []
    for role, split in manifest.splits():
        split.require_complete()
        records = "records not counted" if split.records is None else counted(split.records, "record")
        lines += [f"{role}: {split.name} ({split.format}, {records})"]
        lines += [f"  {file['path']}  {file['bytes']:,} bytes" for file in split.describe()["files"]]
    sets = {name: split.describe() for name, split in manifest.eval_sets.items()}
    splits = {"train": manifest.train.describe(), "eval": sets.get("eval"), "eval_sets": sets}
    return Output({"fingerprint": manifest.fingerprint, **splits, "notes": manifest.notes}, lines)


def validate(*settings: Settings) -> Output:
    """Check the shards, and report all problems at once."""
    from tasks.stages.discover import discover_dataset
    from tasks.stages.validate import validate_shards

    config = load_config(settings)
    with guarded_from_pruning(config):
        report, shown = run_alone(dataclasses.replace(validate_shards, require=None), config, discover_dataset(config))
    fields = {"ok": report.ok, "records": report.records, "cached": not report.shards_read}
    fields |= report.model_dump(mode="json", exclude={"manifest", "overlapping", "copies_with_forgotten"})
    return Output(fields, text_table(shown.tables[-1]), report.require_ok)


def curate(*settings: Settings, to: str | None = None, name: str | None = None, removed: str | None = None) -> Output:
    """Remove junk, copies and what the evaluation sets hold, and account for each document.

    Args:
        to: A folder in which what is kept is written as a TFDS dataset, on disk or in a bucket.
        name: That dataset's name, as `name[/config][:version]`.
        removed: A file for a line of JSON about each removed document.
    """
    from flows.chain import checked_manifest
    from tasks.stages.curate import Outputs, curate_to

    config, outputs = load_config(settings), Outputs.checked(to or "", name or "", removed or "")
    with guarded_from_pruning(config):
        stage = dataclasses.replace(curate_to, require=None)
        report, shown = run_alone(stage, config, checked_manifest(config), outputs)
    lines = text_table(shown.tables[0])
    if path := shown.counts["path"]:
        lines.append(f"Wrote {path}")
    fields = shown.counts | {"cached": shown.cached, "warnings": shown.warnings}
    return Output(fields, lines, report.require_ok)


def tokenizer(*settings: Settings) -> Output:
    """Train a tokenizer, or load the given one, and check it on held-out text."""
    from flows.retraining import manifest_to_train_on
    from tasks.stages.tokenizer import prepare_tokenizer

    config = load_config(settings)
    with guarded_from_pruning(config):
        report, shown = run_alone(prepare_tokenizer, config, manifest_to_train_on(config))
    return Output(report.model_dump(mode="json"), text_table(shown.tables[0]))


def batches(
    *settings: Settings, start: Annotated[int, _FromZero] = 0, out: str | None = None, text: bool = False
) -> Output:
    """Show what the model sees from step `--start` up to `steps`.

    Args:
        start: The first step. With the `run_name` of a run, its nearest checkpoint saves computing the steps before.
        out: A .npz file for the arrays, as [step, row, position].
        text: Also decode each row, and name its source, files and offsets. Of conversations and pairs,
            the targets stand in double brackets.
    """
    from flows.chain import prepare_tokens
    from flows.retraining import manifest_to_train_on
    from tasks.replay import replay

    config = load_config(settings)
    with guarded_from_pruning(config):
        data = prepare_tokens(config, manifest_to_train_on(config))
        with terminal_progress("batches"):
            fields = replay(config, data, start, out, text)
    steps, documents = counted(fields["steps"], "step"), counted(fields["documents"], "document")
    seen = f"{steps}, {documents}, {fields['tokens']:,} tokens"
    lines = []
    for row in fields.get("texts", ()):
        lines.append(f"Step {row['step']}, row {row['row']}, from {row['source']}")
        for each in row["pieces"]:
            lines.append(f"  {each['file']}, offset {each['offset']}: {each.get('marked', each['text'])!r}")
    lines.append(f"{seen}, {fields['dropped_tokens']:,} dropped; rows are {fields['fill']:.2%} full.")
    return Output(fields, lines)


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_json(each) for each in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    return value if math.isfinite(value) else str(value)


def inspect(*pattern: str, count: Annotated[int | None, Parameter(name=["-n", "--count"]), _FromZero] = None) -> Output:
    """Print the Examples or SequenceExamples of TFRecord files as JSON lines.

    Args:
        pattern: Files, or a pattern in quotes.
        count: Stop after so many.
    """
    from headrace.datasets.reading import read_sequence_examples

    def flat(context: dict[str, Any], lists: dict[str, Any]) -> dict[str, Any]:
        steps = {f"feature_lists/{name}" if name in context else name: each for name, each in lists.items()}
        features = context | steps
        return {name: _as_json(values) for name, values in features.items()}

    if not pattern:
        raise SettingsError("Give the files to read: headrace inspect 'data/*.tfrecord*'")
    if other := next((each for each in pattern if _OTHER_FORMATS.search(each) and ".tfrecord" not in each), None):
        raise SettingsError(
            f"inspect reads only TFRecord. To see the text of {other}, "
            f"run: headrace batches tiny {shlex.quote(f'grain_train_files={other}')} steps=1 --text"
        )
    examples = itertools.islice((flat(*example) for each in pattern for example in read_sequence_examples(each)), count)
    lines = (json.dumps(example, ensure_ascii=False).translate(_LINE_BREAKS) for example in examples)
    return Output({"examples": examples}, lines)


def _refuse_other_settings(patterns: tuple[str, ...]) -> None:
    from configs.run_config import GROUP_OF

    flags = {"to", "name", "split", "validation", "column", "document", "format", "encoding"}
    for each in patterns:
        key, equals, value = each.partition("=")
        if equals and key in flags:
            raise SettingsError(f"convert takes {key} as a flag: --{key} {value}")
        if equals and key in GROUP_OF:  # a partition's folder, such as date=2026-01-01, is no setting
            raise SettingsError(
                f"convert takes no setting {key}, only on_bad_data and max_bad_fraction. "
                "`headrace convert --help` lists its flags."
            )


def convert(
    *pattern: str,
    to: str,
    name: str,
    split: str = "train",
    validation: str | None = None,
    column: list[str] | None = None,
    document: Literal["line", "paragraph", "file"] | None = None,
    format: Literal["text", "jsonl", "csv", "tsv", "parquet"] | None = None,
    encoding: str = "utf-8-sig",
) -> Output:
    """Write text, JSON Lines, CSV, TSV or Parquet as a TFDS dataset.

    Args:
        pattern: Files, a pattern in quotes or a dataset's folder. on_bad_data=skip and max_bad_fraction may follow.
        to: The folder that becomes `dataset_path`, on disk or in a bucket.
        name: The dataset's name, as `name[/config][:version]`.
        split: The split that the files become.
        validation: A pattern of files for a `validation` split.
        column: A key or column to keep; may be repeated. By default `text`.
        document: What one document of a plain text file is: by default a line, but a whole file of code or markup.
            Paragraphs end at an empty line.
        format: By default, from each file's name and start.
        encoding: Of text, JSON Lines and tables.
    """
    from headrace import storage
    from headrace.conversion.records import input_files, read_records
    from headrace.datasets.writing import writing_dataset

    settings = tuple(each for each in pattern if each.startswith(("on_bad_data=", "max_bad_fraction=")))
    checks, pattern = load_config(settings).checks, tuple(each for each in pattern if each not in settings)
    _refuse_other_settings(pattern)
    allowed = checks.max_bad_fraction if checks.on_bad_data == "skip" else None
    if not pattern or (validation and split == "validation"):
        raise SettingsError(
            "Give the files of each split once: headrace convert 'text/*.jsonl' --to data --name corpus"
        )
    patterns = {split: pattern} | ({"validation": (validation,)} if validation else {})
    loose_text = format == "text" or (not format and document == "file")
    files = {part: input_files(given, part, loose_text) for part, given in patterns.items()}
    if both := [file.path for file in files[split] if validation and file in files["validation"]]:
        log.warning("%s", f"These files go into both {split} and validation: {listed(both)}.")
    with terminal_progress("convert"), writing_dataset(storage.absolute(to), name) as writer:
        for part, sources in files.items():
            records = read_records(sources, column or ["text"], format, document, encoding, allowed)
            writer.add_split(part, records)
    counts = {part: sum(lengths) for part, lengths in writer.shard_lengths.items()}
    written = " and ".join(f"{counted(count, 'document')} as {part}" for part, count in counts.items())
    fields = {"path": writer.folder, "records": counts[split], "splits": counts}
    return Output(fields, f"Wrote {written} to {writer.folder}")
