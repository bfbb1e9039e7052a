"""Finds the hashes under which a model may know the documents that it has to forget, and the files that hold them."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace import storage
from headrace.cache import Cache
from headrace.curation.keep_where import Condition, partition_values
from headrace.datasets.manifest import Split
from headrace.errors import DataError
from headrace.formats.document_text import is_document
from headrace.formats.documents import place_of
from headrace.formats.hashing import are_among, document_hashes
from headrace.meter import Meter
from headrace.parallel import map_in_threads
from headrace.privacy.bans import loose_hashes
from tasks.privacy.named_documents import Batch, batches_of, each_shard_of, is_named_by
from tasks.retraining.hashes import Hashes, joined
from tasks.retraining.ledger import Edit
from tasks.retraining.taught import Taught


class Ban(NamedTuple):
    hashes: Hashes  # sorted, with those that were banned before
    documents: int  # that are named now
    holders: list[str]  # the user's files that still hold a banned one
    copies: list[str]  # of those in the cache, through which they were searched
    unread: list[str]  # why a file could not be searched


class Search:
    """`edits` are those of the model's runs."""

    def __init__(self, edits: Collection[Edit], cache: Cache) -> None:
        self._edits = [Edit(), *{*edits} - {Edit()}]
        self._cache = cache
        self._unread: dict[str, None] = {}

    def _batches(self, splits: Sequence[Split], conditions: Sequence[Condition] = ()) -> Iterator[Batch]:
        shards = each_shard_of(splits)
        meter = Meter("searching the data", len(shards), "shards")
        for alone in shards:
            try:
                for batch in batches_of(alone, self._cache, conditions):
                    self._unread |= dict.fromkeys(batch.damage[:1])
                    yield batch
            except DataError as error:  # as of a shard in quarantine
                self._unread[str(error)] = None
            meter.add(1)

    def _forms(self, batch: Batch) -> Hashes:
        """A column for each document. The first row is of the documents as they are."""
        kind, token_ids = batch.reading.kind, batch.reading.columns.token_ids
        forms = [each.applied(batch.documents, kind, token_ids) for each in self._edits]
        rows = np.array([hashes(each, token_ids) for each in forms for hashes in (document_hashes, loose_hashes)])
        is_emptied = np.repeat(
            [[not any(map(len, x)) for x in zip(*each.columns, strict=True)] for each in forms], 2, 0
        )
        return np.where(is_emptied, rows[0], rows)  # or it would match all that c4 leaves nothing of

    def ban(
        self, named: Sequence[Split], conditions: Sequence[Condition], known: Hashes, data: Sequence[Split], old: Hashes
    ) -> Ban:
        """The documents of `named` that meet the conditions, and those of which only the `known` hashes are left."""
        forms = [self._forms(batch) for batch in self._batches(named, conditions) if batch.documents]
        read = np.unique(joined(each.ravel() for each in forms))
        count = len(np.unique(joined(each[0] for each in forms))) + len(np.setdiff1d(known, read))
        hashes = np.unique(joined([read, known, old]))
        # A copy with other spacing has a hash of its own, under which a run may have been given it.
        variants, holders, copies = [], dict[str, None](), set[str]()
        for batch in (each for each in self._batches([*data, *named]) if each.documents) if len(hashes) else ():
            own = self._forms(batch)
            is_banned = are_among(own.ravel(), hashes).reshape(own.shape).any(axis=0)
            variants.append(own[:, is_banned].ravel())
            if is_banned.any() and batch.shard.layout and batch.shard.layout.file != batch.shard.file:
                copies.add(batch.shard.layout.file.path)
            holders |= dict.fromkeys(place_of(batch.shard.file.path, at)[0] for at in batch.numbers[is_banned].tolist())
        return Ban(np.union1d(hashes, joined(variants)), count, [*holders], [*copies], [*self._unread])


def _columns_in(path: str, conditions: Sequence[Condition]) -> dict[str, str | None]:
    """A folder like `customer=acme` is a column, and so are the path and the name of a document."""
    own = {"path": path, "name": path.rpartition("/")[2]} if is_document(path) else {}
    return partition_values(path, conditions) | own


def known_from_ledgers(runs: Sequence[Taught], patterns: Sequence[str], conditions: Sequence[Condition]) -> Hashes:
    """The documents that came from such files, which may have been changed or deleted since.
    A condition counts only if the path decides it."""

    def is_named(path: str) -> bool:
        values = _columns_in(path, conditions)
        are_met = all(each.column in values and each.holds(values[each.column]) for each in conditions)
        return are_met and (not patterns or any(is_named_by(each, path) for each in patterns))

    return np.unique(joined(hashes for run in runs for file, hashes in run.hashes_by_file() if is_named(file.path)))


def earlier_shards(
    runs: Sequence[Taught], data: Sequence[Split], conditions: Sequence[Condition]
) -> tuple[list[str], list[str]]:
    """Of those that were trained on, and whose records have to be asked: the ones that are no longer part of the
    data, and the ones that have lost records or are gone."""
    delivered = {shard.file.path for split in data for shard in split.shards}
    columns = {each.column for each in conditions}
    shards = (file for run in runs for file in run.files if not is_document(file.path))
    sizes = {each.path: each.size or 0 for each in shards if not columns <= _columns_in(each.path, conditions).keys()}
    now = dict(zip(sizes, map_in_threads(storage.stat, [*sizes]), strict=True))
    gone = [path for path, file in now.items() if not file or file.size < sizes[path]]
    return [path for path, file in now.items() if file and path not in delivered], gone
