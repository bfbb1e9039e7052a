"""A run's ledger: which documents it was given, and from which files. It holds hashes and counts, and no text.

A night keeps its own in the registry, and any other run in its folder.
"""

import collections
import contextlib
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from configs.run_config import RunConfig
from headrace import storage
from headrace.curation.scratch import new_file
from headrace.datasets.manifest import DataKind, Manifest, Shard, Split
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.errors import DataError
from headrace.formats.documents import index_of
from headrace.formats.frames import CHUNK_BYTES
from headrace.formats.hashing import are_among, document_hashes, without
from headrace.formats.interface import Documents
from headrace.meter import Meter
from headrace.parallel import map_in_threads
from headrace.privacy.finding import Kind
from headrace.privacy.redaction import redacted
from headrace.schema import Stored
from headrace.storage import File
from tasks.retraining.hashes import HASH, Hashes, joined
from tasks.runners.stage import current_runner

Given = Iterable[tuple[Shard, Hashes]]  # a shard as it is trained on, which may be curation's copy, and its documents

_MOST_BYTES_READ_AGAIN = 1 << 30
_SHARDS_AT_ONCE = 16
_FIGURES = {"validate": ("redacted", "forgotten"), "curate": ("documents_in", "documents_out", "removed")}


class Edit(NamedTuple):
    """What a run does to a document's text before it takes its hash."""

    redact: tuple[Kind, ...] = ()
    c4: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Edit":
        return cls(tuple(settings.get("redact", ())), "c4" in settings.get("quality_filters", ()))

    def applied(self, documents: Documents, kind: DataKind, token_ids: bool) -> Documents:
        columns, counts = documents.columns, collections.Counter[str]()
        if self.redact and not token_ids:
            columns = [[redacted(each, self.redact, counts) for each in column] for column in columns]
        if self.c4 and kind == "text" and documents:
            from headrace.curation.quality.measuring import as_c4_leaves_them  # which loads compiled loops

            columns = [as_c4_leaves_them(columns[0])]
        return dataclasses.replace(documents, columns=columns)


class GivenFile(NamedTuple):
    path: str
    size: int | None
    sha256: str | None
    records: int | None  # all that it held for training
    documents: int  # those that the run was given, and its line had not seen


class Ledger(Stored):
    """`files.json`. Beside it, `given.u64` has the hashes of each file's documents in turn."""

    files: tuple[GivenFile, ...]
    figures: dict[str, Any]
    """What validation and curation counted in all of the run's data."""


def figures_of(stages: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {key: stages[name][key] for name, keys in _FIGURES.items() for key in keys if key in stages.get(name, ())}


def _sha256(file: File) -> str:
    read, digest = storage.range_reader(file), hashlib.sha256()
    for offset in range(0, file.size, CHUNK_BYTES):
        digest.update(read(offset, min(CHUNK_BYTES, file.size - offset)))
    return digest.hexdigest()


def _of_bundle(bundle: Shard, reading: Reading, given: Hashes, c4: bool) -> Iterator[tuple[GivenFile, Hashes]]:
    assert bundle.layout is not None
    index, wanted = index_of(bundle.layout.file), np.unique(given)
    for documents in OpenShard(bundle.replace(slice=None), reading._replace(holdout_fraction=0.0)).read_all():
        hashes = document_hashes(Edit(c4=c4).applied(documents, "text", False), False)
        for at in np.flatnonzero(are_among(hashes, wanted)).tolist():
            packed = index[documents.positions[at]]
            yield GivenFile(packed.member.path, packed.member.size, packed.sha256, 1, 1), hashes[at : at + 1]


def by_file(delivered: Split, given: Given, c4: bool) -> Iterator[tuple[GivenFile, Hashes]]:
    """A copy whose source is not among `delivered` is known only by that source's path."""
    sources = {
        shard.file.path: (shard, Reading.of(each, delivered)) for each in delivered.sources for shard in each.shards
    }
    meter = Meter("noting the files", len(sources), "shards")

    def of_shard(shard_and_hashes: tuple[Shard, Hashes]) -> list[tuple[GivenFile, Hashes]]:
        shard, hashes = shard_and_hashes
        meter.add(1)
        if shard.origin and shard.origin not in sources:
            return [(GivenFile(shard.origin, None, None, None, len(hashes)), hashes)]
        source, reading = sources[shard.origin or shard.file.path]
        if source.bundled_bytes is not None:
            return [*_of_bundle(source, reading, hashes, c4)]
        file = source.file
        return [(GivenFile(file.path, file.size, _sha256(file), source.records, len(hashes)), hashes)]

    left = (each for each in given if len(each[1]))
    while some := [each for _, each in zip(range(_SHARDS_AT_ONCE), left, strict=False)]:
        for files in map_in_threads(of_shard, some, storage.threads_for(some[0][0].file.path)):
            yield from files


def write_ledger(folder: str, delivered: Split, given: Given, c4: bool) -> None:
    files = []
    with new_file(f"{folder}/given.u64") as out:
        for file, hashes in by_file(delivered, given, c4):
            files.append(file)
            out.write(np.ascontiguousarray(hashes, HASH).tobytes())
    stages = {name: record.description.counts for name, record in current_runner().records.items()}
    ledger = Ledger(files=tuple(files), figures=figures_of(stages))
    storage.write(f"{folder}/files.json", ledger.model_dump_json().encode())


def read_ledger(folder: str) -> tuple[Ledger, Hashes] | None:
    ledger = Ledger.load_if_present(f"{folder}/files.json")
    if not ledger:
        return None
    content = storage.read_from(f"{folder}/given.u64", 0)
    if len(content) != HASH.itemsize * sum(each.documents for each in ledger.files):
        raise DataError(f"{folder}/given.u64 is damaged or gone, so what the run was taught is not known. Restore it.")
    return ledger, np.frombuffer(content, HASH)


def split_by_file(files: Sequence[GivenFile], given: Hashes) -> list[tuple[GivenFile, Hashes]]:
    ends = np.cumsum([each.documents for each in files]).tolist()
    return [(each, given[end - each.documents : end]) for each, end in zip(files, ends, strict=True)]


def copy_ledger(source: str, target: str) -> None:
    for name in ("given.u64", "files.json") if read_ledger(source) else ():
        storage.write(f"{target}/{name}", storage.read(f"{source}/{name}"))


def all_documents(split: Split) -> Given:
    """Reads them."""
    withheld, token_ids = frozenset(split.withheld), split.columns.token_ids
    meter = Meter("reading the data", split.data_bytes)
    for source in split.sources:
        for shard in source.shards:
            parts = (
                without(each, withheld, token_ids) for each in OpenShard(shard, Reading.of(source, split)).read_all()
            )
            yield shard, joined(document_hashes(each, token_ids) for each in parts)
            meter.add(shard.data_bytes)


def write_ledger_of_run(config: RunConfig, delivered: Manifest, trained: Manifest) -> None:
    """For a run that is no night. Large data is not read again for it, and is looked up only when somebody asks."""
    folder = config.run_folder.ledger
    is_small = delivered.train.data_bytes <= _MOST_BYTES_READ_AGAIN and config.checks.validation == "full"
    if is_small and config.training.enable_checkpointing and not storage.stat(f"{folder}/files.json"):
        with contextlib.suppress(DataError):  # the data has changed while it trained, which an audit will tell
            write_ledger(folder, delivered.train, all_documents(trained.train), Edit.of(config.flat()).c4)
