"""Judges the results of a split's shards: which findings refuse the data, and which only warn."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from headrace.datasets.manifest import Shard, Split
from headrace.datasets.tuning_columns import MEANINGS
from headrace.errors import SettingsError, counted, listed
from headrace.formats import DOCUMENTS, counts_bytes
from headrace.formats.conversations import MESSAGES
from headrace.formats.documents import place_of
from headrace.formats.interface import FileFormat, is_labelled
from headrace.validation.options import CheckOptions
from headrace.validation.report import Problem, SplitStatistics
from headrace.validation.shard_check import ShardResult

# Skipping cannot help: the file is of another kind or not there yet, or blocks would misread it.
_NEVER_SKIPPED = ("not_tfrecord", "not_jsonl", "not_downloaded", "nested_frame")
_WRONG_COLUMN = {"missing_column", "wrong_type", "unknown_shape"}


class CheckedShard(NamedTuple):
    file_format: FileFormat
    shard: Shard
    result: ShardResult

    @property
    def data_bytes(self) -> int:
        return self.shard.replace(layout=self.result.layout).data_bytes

    @property
    def counts_bytes(self) -> bool:
        return counts_bytes(self.file_format)


def require_columns(role: str, whole: Split, checked: list[CheckedShard]) -> None:
    """If no record at all has the columns, it is the setting that is wrong, not the data."""
    for source in whole.sources:
        split = whole.only_text() if source.text_column else whole
        shards = set(source.shards)
        results = [each.result for each in checked if each.shard in shards]
        wrong = [result for result in results if _WRONG_COLUMN & {*result.damage_kinds}]
        if not wrong or any(result.all_documents for result in results):
            continue
        types, names = wrong[0].column_types, split.columns.names
        found = listed([f"{name} ({kind})" for name, kind in types.items()], 40)
        if not split.columns.token_ids and not split.is_plain_text:
            problem = next(each.message for each in wrong[0].damage if each.kind in _WRONG_COLUMN)
            like = "prompt,chosen,rejected" if split.kind == "pairs" else "messages or question,answer"
            are_pairs = split.kind == "conversations" and "chosen" in types
            hint = ", or for preference pairs set use_dpo=true" if are_pairs else ""
            raise SettingsError(
                f"{place_of(source.shards[0].file.path, 0)[0]}: {problem}. Its columns are: {found}. "
                f"Name those to read as {role}_data_columns, like {like}{hint}."
            )
        names = names[:1] if is_labelled(split.columns) else names
        wanted, other = ("token ids", "text") if split.columns.token_ids else ("text", "token ids")
        fix = f"Set {role}_data_columns"
        if all(types.get(name) == wanted for name in names):  # the first record has them, so its fault is another
            continue
        if all(types.get(name) == other for name in names):
            fix = f"Set tokenize_{role}_data={str(split.columns.token_ids).lower()}"
        elif wanted not in types.values() and other in types.values():
            fix += f" and tokenize_{role}_data={str(split.columns.token_ids).lower()}"
        known = {MEANINGS.get(name.partition(".")[0]) for name in types}
        if split.is_plain_text and "chosen" in known:
            fix += ", or for preference pairs use_dpo=true"
        elif split.is_plain_text and (MESSAGES in types.values() or known & {"output", "completion"}):
            fix += ", or for conversations use_sft=true"
        raise SettingsError(
            f"{place_of(source.shards[0].file.path, 0)[0]} has no column {' and '.join(map(repr, names))} of {wanted}. "
            f"Its columns are: {found}. {fix}."
        )


def _count_gap(each: CheckedShard, full: bool) -> tuple[int, int] | None:
    """The records found and the records promised, where they are known to differ."""
    shard, result = each.shard, each.result
    if shard.records is None:
        return None
    laid_out = shard.replace(layout=result.layout)
    if result.layout is None or result.counted is not None:
        found = result.counted or result.bad_records
    elif not each.counts_bytes:
        found = laid_out.span.stop - laid_out.span.start + (result.layout.lost.records if result.layout.lost else 0)
    elif full or laid_out.span.is_covered_by_ends:
        found = result.all_documents + result.bad_records
    else:
        return None
    return None if found == shard.records else (found, shard.records)


def _summed(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sorted(sum(map(collections.Counter, counts), collections.Counter[str]()).items()))


def by_kind(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items()) or "none"


class SplitFindings:
    def __init__(self, role: str, split: Split, checked: list[CheckedShard], options: CheckOptions) -> None:
        self._role, self._split, self._checked, self._options = role, split, checked, options
        self._full = options.validation == "full"
        self._results = [each.result for each in checked]
        self._gaps = [_count_gap(each, self._full) for each in checked]
        self._bad_records = sum(result.bad_records for result in self._results)
        self._bad_bytes = sum(result.bad_bytes for result in self._results)
        self._total_bytes = sum(each.data_bytes for each in checked)
        # Records that are simply gone are charged at the split's average size.
        average = self._total_bytes / max(sum(each.shard.records or 0 for each in checked), 1)
        for gap, result in zip(self._gaps, self._results, strict=True):
            if gap and (gone := gap[1] - gap[0]) > 0:
                charge = max(0, round(gone * average) - result.bad_bytes)
                self._bad_records += gone
                self._bad_bytes += charge
                self._total_bytes += charge

    def statistics(self, duplicates: int | None) -> SplitStatistics:
        lengths: collections.Counter[int] = collections.Counter()
        for result in self._results:
            lengths.update(result.lengths)
        ordered = sorted(lengths)
        reached = list(zip(ordered, itertools.accumulate(lengths[length] for length in ordered), strict=True))

        def percentile(share: float) -> int:
            return next((length for length, count in reached if count >= share * reached[-1][1]), 0)

        filled = [result for result in self._results if result.documents]
        shortest = min((result.shortest for result in filled), default=0)
        return SplitStatistics(
            documents=lengths.total(),
            total_length=sum(result.total_length for result in filled),
            shortest=shortest,
            median=max(percentile(0.5), shortest),
            p99=max(percentile(0.99), shortest),
            longest=max((result.longest for result in filled), default=0),
            empty=lengths[0],
            not_utf8=sum(result.not_utf8 for result in filled),
            duplicates=duplicates,
            largest_id=max((result.id_range[1] for result in filled if result.id_range), default=None),
            bad_records=self._bad_records,
            bad_bytes=self._bad_bytes,
            held_out=sum(result.held_out_documents for result in self._results),
            forgotten=sum(result.forgotten for result in self._results),
            redacted=_summed(result.redacted for result in self._results),
            sampled_bytes=sum(result.sampled_bytes for result in self._results),
            private_values=_summed(result.private_values for result in self._results),
        )

    def _shard_problems(self, each: CheckedShard, gap: tuple[int, int] | None) -> Iterator[Problem]:
        path, result = each.shard.file.path, each.result
        skipped: Literal["error", "warning"] = "warning" if self._options.on_bad_data == "skip" else "error"
        inflated = each.counts_bytes and result.layout and result.layout.file != each.shard.file
        for kind, offset, _, message, records in result.damage:
            line = result.lines.get(offset or 0) if records else None
            note = " (offset in the inflated bytes)" if inflated and records and not line else ""
            severity = "error" if kind in _NEVER_SKIPPED else skipped
            if line and result.layout and result.layout.of_array:
                offset, line, message = None, None, f"record {line}: {message}"
            file = path
            if each.file_format == DOCUMENTS and offset is not None:
                file, offset = place_of(path, offset)[0], None
            yield Problem(severity=severity, kind=kind, file=file, offset=offset, line=line, message=message + note)
        for kind, count in result.damage_kinds.items():
            if (more := count - sum(damage.kind == kind for damage in result.damage)) > 0:
                yield Problem(severity=skipped, kind=kind, file=path, count=more, message=f"{more:,} more like that")
        if gap and result.layout:
            message = f"holds {counted(gap[0], 'record')}, but shardLengths in dataset_info.json says {gap[1]:,}"
            severity = skipped if gap[0] < gap[1] else "error"
            yield Problem(severity=severity, kind="count_mismatch", file=path, message=message)
        elif not each.shard.file.size and each.shard.records is None:
            yield Problem(severity="warning", kind="empty_shard", file=path, message="the file is empty")

    def _id_problems(self, vocab_size: int | None) -> Iterator[Problem]:
        for _, shard, result in self._checked:
            low, high = result.id_range or (0, 0)
            if low < 0 or high >= (vocab_size or 1 << 31):
                column = f"{' and '.join(map(repr, self._split.columns.names))} (token ids)"
                limit = "which no vocabulary holds"
                if vocab_size:
                    limit = f"outside the vocabulary of {vocab_size:,}. Check vocab_size and the tokenizer"
                message = f"the column {column} holds the id {low if low < 0 else high}, {limit}"
                yield Problem(severity="error", kind="id_out_of_range", file=shard.file.path, message=message)

    def _document_problems(self, statistics: SplitStatistics) -> Iterator[Problem]:
        role, where = self._role, "" if self._full else " at the shards' ends"
        if not statistics.total_length and not statistics.bad_records and self._checked:
            if self._full or not statistics.documents:
                yield Problem(severity="error", kind="no_documents", message=f"{self._split.name} holds no text")
        elif count := statistics.empty:
            message = f"{role} has {counted(count, 'empty document')}{where}"
            yield Problem(severity="warning", kind="empty_documents", count=count, message=message)
        if count := statistics.not_utf8:
            _, shard, result = next(each for each in self._checked if each.result.not_utf8)
            message = f"the first of {counted(count, 'non-UTF-8 document')} in {role}{where}"
            found: Any = {"kind": "not_utf8", "file": shard.file.path, "offset": result.first_not_utf8, "count": count}
            found["line"] = result.lines.get(result.first_not_utf8 or 0)
            if count > statistics.documents / 2:
                cause = "so the column holds no text, or text in an encoding that `headrace convert` has to be told"
                yield Problem(severity="error", message=f"{message}, {cause}", **found)
            else:
                yield Problem(severity="warning", message=f"{message}, whose bad bytes are read as U+FFFD", **found)
        if count := statistics.duplicates or 0:
            message = f"{role} has {counted(count, 'exact duplicate')} of other documents"
            yield Problem(severity="warning", kind="duplicates", count=count, message=message)

    def _privacy_problems(self, statistics: SplitStatistics) -> Iterator[Problem]:
        if found := statistics.private_values:
            sample = f"a sample of {statistics.sampled_bytes:,} bytes of {self._role}"
            message = (
                f"{sample} holds values that a model may recite: {by_kind(found)}. redact={','.join(found)} masks them"
            )
            yield Problem(severity="warning", kind="private_values", count=sum(found.values()), message=message)
        for _, shard, result in self._checked:
            if count := result.forgotten:
                file = None if shard.bundled_bytes is not None else shard.file.path
                message = f"{self._role} leaves out {counted(count, 'forgotten document')} that the source still holds"
                yield Problem(severity="warning", kind="forgotten", file=file, count=count, message=message)

    def problems(self, statistics: SplitStatistics, vocab_size: int | None) -> Iterator[Problem]:
        for path in self._split.missing:
            yield Problem(severity="error", kind="missing_shard", file=path, message="the shard is missing")
        for each, gap in zip(self._checked, self._gaps, strict=True):
            yield from self._shard_problems(each, gap)
        if bare := sum(not result.layout.checksums for result in self._results if result.layout):
            files = counted(bare, "Parquet file")
            message = f"{self._role} has {files} without page checksums, where a flipped byte can pass unseen"
            yield Problem(severity="warning", kind="no_checksums", count=bare, message=message)
        yield from self._id_problems(vocab_size)
        yield from self._document_problems(statistics)
        yield from self._privacy_problems(statistics)
        if self._options.on_bad_data == "skip" and self._bad_records + self._bad_bytes:
            share, limit = self._bad_bytes / max(self._total_bytes, 1), self._options.max_bad_fraction
            count = self._bad_records
            records = counted(count, "damaged record")
            message = f"{self._role} loses {records}, {share:.3%} of its bytes; max_bad_fraction={limit:g}"
            if share > limit or not statistics.documents:
                yield Problem(severity="error", kind="too_much_damage", count=count, message=message)
            else:
                yield Problem(severity="warning", kind="skipped_records", count=count, message=message)
