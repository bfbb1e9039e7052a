"""What curation gives: the data that is kept, an account of every other document, and warnings or a refusal."""

import collections
import dataclasses
import heapq
import itertools
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from headrace import storage
from headrace.curation import duplicates
from headrace.curation.options import CurationOptions
from headrace.curation.removals import EXAMPLES_A_REASON, Removals
from headrace.curation.scratch import new_file, shard_and_record
from headrace.curation.writing import Holdout, write_splits
from headrace.datasets.manifest import Manifest, Split
from headrace.datasets.writing import writing_dataset
from headrace.errors import IS_IN_A_FORM, DataError, counted
from headrace.formats.documents import place_of
from headrace.meter import Meter

_MADE_FOR_ENGLISH = "They are made for English prose; leave them out for such data."
_UNLIKE_ENGLISH = {
    "other_script_documents": "in another script than Latin",
    "source_code_documents": "of what looks like source code",
}


class DocumentPlace(NamedTuple):
    """Where a document is: its file, and its number there from 0."""

    file: str
    record: int  # from 0


class Removal(NamedTuple):
    """A removed document, the reason, and for a copy the document that is kept."""

    file: str
    record: int
    reason: str
    duplicate_of: DocumentPlace | None  # a document that is kept


class RemovedByRule(NamedTuple):
    """What one rule removed, with a few examples."""

    why: str
    documents: int
    bytes: int
    examples: tuple[tuple[DocumentPlace, str], ...]  # each with its start


ShardRemovals = Sequence[tuple[str, Sequence[Removals]]]  # each source shard's path, and what each step took of it


def by_rule(shards: ShardRemovals, reasons: dict[str, str]) -> dict[str, RemovedByRule]:
    found = {name: RemovedByRule(why, 0, 0, ()) for name, why in reasons.items()}
    for path, steps in shards:
        for name, count in (each for step in steps for each in step.counts.items()):
            why, documents, size, examples = found[name]
            shown = count.examples[: EXAMPLES_A_REASON - len(examples)]
            examples += tuple((DocumentPlace(*place_of(path, record)), start) for record, start in shown)
            found[name] = RemovedByRule(why, documents + count.documents, size + count.length, examples)
    return {name: each for name, each in found.items() if each.documents}


def _listed(step: Removals) -> Iterator[tuple[int, str, int]]:
    names = {count.number: name for name, count in step.counts.items()}
    return ((int(row["record"]), names[row["reason"]], int(row["kept"])) for row in step.rows())


@dataclasses.dataclass(frozen=True)
class CurationReport:
    """Bytes are those of the text, or the number of ids. `bytes_in` is the sum of `bytes_out`, `edited_bytes` and the
    bytes of each rule.

    >>> manifest = headrace.discover(headrace.DataOptions(dataset_path="builtin:python"))
    >>> report = headrace.curate(manifest, headrace.CurationOptions(deduplicate="exact"))
    >>> report.documents_in == report.documents_out + sum(report.removed.values())
    True
    """

    manifest: Manifest
    """Its training split holds what is kept, as shards in the cache. The evaluation sets are as they were."""
    rules: dict[str, RemovedByRule]
    """Those that removed anything, in the order in which they were asked."""
    documents_in: int
    documents_out: int
    bytes_in: int
    bytes_out: int
    edited_documents: int
    """Those that the filter `c4` or a rule of your own has changed, counted once for each of the two."""
    edited_bytes: int
    skipped_records: int
    """Damaged ones, under `on_bad_data=skip`. They are not among `documents_in`."""
    redacted: dict[str, int]
    """The values that `redact` has replaced, by kind, before any rule saw the text."""
    warnings: tuple[str, ...]
    shards_read: int
    """Source shards whose result was not in the cache."""
    _shards: ShardRemovals = dataclasses.field(repr=False)
    _refusal: str | None = None
    _holdout: Holdout | None = dataclasses.field(default=None, repr=False)

    @property
    def removed(self) -> dict[str, int]:
        return {name: each.documents for name, each in self.rules.items()}

    @property
    def ok(self) -> bool:
        return not self._refusal

    def require_ok(self) -> Manifest:
        """Raises `DataError` if too much was removed."""
        if self._refusal:
            raise DataError(self._refusal)
        return self.manifest

    def removals(self) -> Iterator[Removal]:
        """Every removed document, in the order of the data."""
        for path, steps in self._shards:
            for record, reason, kept in heapq.merge(*map(_listed, steps)):
                shard, its_record = shard_and_record(kept)
                original = DocumentPlace(*place_of(self._shards[shard][0], its_record)) if kept >= 0 else None
                yield Removal(*place_of(path, record), reason, original)

    def write_removals(self, path: str | os.PathLike[str]) -> None:
        """A line of JSON for each, on disk or in a bucket."""
        meter = Meter("listing removals", sum(self.removed.values()), "documents")
        with new_file(storage.absolute(os.fspath(path))) as out:
            for each in meter.each(self.removals()):
                original = each.duplicate_of._asdict() if each.duplicate_of else None
                line = each._asdict() | {"duplicate_of": original}
                out.write(f"{json.dumps(line)}\n".encode())

    def write_dataset(self, to: str | os.PathLike[str], name: str) -> str:
        """What is kept as the split `train` of a TFDS dataset, beside the evaluation sets. Returns its folder."""
        manifest = self.require_ok()
        with writing_dataset(storage.absolute(os.fspath(to)), name) as writer:
            write_splits(writer, manifest, self._holdout)
        return writer.folder


def warnings_of(figures: Mapping[str, int], options: CurationOptions, rules: Mapping[str, RemovedByRule]) -> list[str]:
    warnings = []
    for figure, what in _UNLIKE_ENGLISH.items():
        if count := figures[figure]:
            warnings.append(f"The quality filters removed {counted(count, 'document')} {what}. {_MADE_FOR_ENGLISH}")
    no_stop_words = rules.get("gopher_quality.few_stop_words")
    count = no_stop_words.documents if no_stop_words else 0
    # A few such documents are lists, in any corpus.
    if count > 0.02 * figures["documents_in"] or (count and {*options.languages} - {"en"}):
        warnings.append(
            f"The quality filters removed {counted(count, 'document')} for a lack of English words like 'the' and "
            f"'of', as in another language. {_MADE_FOR_ENGLISH}"
        )
    if count := figures["without_value"]:
        warnings.append(f"keep_where removed {counted(count, 'document')} for having no value in its column.")
    if count := figures["skipped_records"]:
        warnings.append(f"Left out: {counted(count, 'damaged record')}.")
    return warnings


def _excess(what: str, shards: ShardRemovals, left: int, limit: float, excused: Collection[str]) -> str | None:
    """What was removed for an `excused` reason counts as kept."""
    taken = collections.Counter[str]()
    for step in itertools.chain.from_iterable(steps for _, steps in shards):
        taken.update({name: count.documents for name, count in step.counts.items()})
    left += sum(taken.pop(name, 0) for name in excused)
    total = taken.total() + left
    share = taken.total() / max(total, 1)
    if not left:
        fault = f"leaves none of {counted(total, 'document')}{what}"
    elif share > limit:
        fault = (
            f"removes {taken.total():,} of {total:,} documents{what}, {share:.1%}, over max_removed_fraction={limit:g}"
        )
    else:
        return None
    most = "".join(f" Most went to {name}: {counted(count, 'document')}." for name, count in taken.most_common(1))
    listing = "The deployment `curate`, given `removed`," if IS_IN_A_FORM.get() else "`headrace curate --removed FILE`"
    return f"Curation {fault}.{most} {listing} lists them."


def refusal_of(
    source: Split, kept: Split, shards: ShardRemovals, limit: float, excused: Collection[str] = ()
) -> str | None:
    """Each source of a mixture is judged too, since its whole weight rests on what is left of it."""
    refusals = [_excess("", shards, kept.records or 0, limit, excused)]
    in_order = iter(shards)
    for before, now in zip(source.sources, kept.sources, strict=True):
        if own := [*itertools.islice(in_order, len(before.shards))]:
            left = sum(shard.records or 0 for shard in now.shards)
            refusals.append(_excess(f" of the source with {own[0][0]}", own, left, limit, excused))
    return next(filter(None, refusals), None)


def judged_as_a_feed(report: CurationReport, source: Split, limit: float) -> CurationReport:
    """A feed may deliver its whole corpus again each day, so its copies are no junk."""
    kept = report.manifest.train
    refusal = refusal_of(source, kept, report._shards, limit, duplicates.REASONS)
    if not all(each.shards for each in kept.sources):  # one held nothing but copies of the others
        report = dataclasses.replace(report, manifest=report.manifest.replace(train=kept.with_sources(kept.sources)))
    return dataclasses.replace(report, _refusal=refusal)
