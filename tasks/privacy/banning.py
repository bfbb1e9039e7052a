"""Finds the hashes under which a model may know the documents that it has to forget, and the files that hold them."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache
from headrace.curation.keep_where import Condition, partition_values
from headrace.datasets.discovery import discover_all
from headrace.datasets.manifest import Split
from headrace.errors import DataError, HeadraceError, SettingsError, counted
from headrace.formats.document_text import is_document
from headrace.formats.documents import place_of
from headrace.formats.hashing import are_among, document_hashes
from headrace.meter import Meter
from headrace.privacy.bans import loose_hashes, read_ban
from headrace.registry import Records, Registry
from tasks.privacy.named_documents import Batch, batches_of, each_shard_of, is_named_by, splits_at
from tasks.retraining.hashes import Hashes, found_in, joined
from tasks.retraining.ledger import Edit, read_ledger, split_by_file
from tasks.retraining.taught import Taught
from tasks.runners.cache_use import note_for_removal, remove_noted


class Request(NamedTuple):
    """The documents of these files, or of all the data, that meet these conditions."""

    patterns: list[str]
    conditions: list[Condition]

    @classmethod
    def parse(cls, files: Sequence[str], where: Sequence[str]) -> "Request":
        try:
            return cls([*map(storage.absolute, files)], [*map(Condition.parse, where)])
        except ValueError as error:
            raise SettingsError(str(error).replace("keep_where", "--where").partition(" Put commas")[0]) from error

    def means(self, path: str) -> bool | None:
        """Whether it means a file's documents. None if that depends on their records.
        A folder like `customer=acme` is a column, and so are the path and the name of a document."""
        if not any(self) or (self.patterns and not any(is_named_by(each, path) for each in self.patterns)):
            return False
        values = partition_values(path, self.conditions)
        if is_document(path):
            values |= {"path": path, "name": path.rpartition("/")[2]}
        elif any(each.column not in values for each in self.conditions):
            return None
        return all(each.column in values and each.holds(values[each.column]) for each in self.conditions)


class Ban(NamedTuple):
    hashes: Hashes  # sorted, with those that were banned before
    documents: int  # that are named now
    holders: list[str]  # the user's files that still hold a banned one
    unread: list[str]  # what could not be searched, and why


class _Search:
    def __init__(self, config: RunConfig, runs: Sequence[Taught], scratch: Cache) -> None:
        edits = {Edit.of(settings) for settings in (config.flat(), *(each.run.lineage.settings for each in runs))}
        edits |= {each._replace(c4=False) for each in edits}  # as gate sets hold them
        self._edits = [Edit(), *edits - {Edit()}]
        self._config, self._cache, self._scratch = config, Cache(config.cache_dir), scratch
        self._shards: dict[Split, Cache] = {}
        self.unread: dict[str, None] = {}
        self.holders: dict[str, None] = {}
        self.copies = set[str]()  # of the holders, in the cache

    def add_the_data(self) -> list[Split]:
        try:
            splits = [split for _, split in discover_all(self._config.data, self._cache, {}).splits()]
        except HeadraceError as error:  # all of it may have been deleted
            self.unread[str(error)], splits = None, []
        self._shards |= dict.fromkeys(shards := each_shard_of(splits), self._cache)
        return shards

    def add_files(self, pattern: str) -> list[Split]:
        """They are read through a scratch cache, since a request that is only tried must leave no copy."""
        shards = each_shard_of(splits_at(pattern, self._config.data, self._scratch))
        self._shards = dict.fromkeys(shards, self._scratch) | self._shards
        return shards

    def forms(self, shards: Sequence[Split], conditions: Sequence[Condition]) -> Iterator[tuple[Batch, Hashes]]:
        """Each batch has a column of hashes for each document. The first row is of the documents as they are."""
        meter = Meter("searching the data", len(shards), "shards")
        for alone in shards:
            try:
                for batch in batches_of(alone, self._shards[alone], conditions):
                    self.unread |= dict.fromkeys(batch.damage[:1])
                    if batch.documents:
                        yield batch, self._forms_of(batch)
            except DataError as error:  # as of a shard in quarantine
                self.unread[str(error)] = None
            meter.add(1)

    def _forms_of(self, batch: Batch) -> Hashes:
        kind, token_ids = batch.reading.kind, batch.reading.columns.token_ids
        forms = [each.applied(batch.documents, kind, token_ids) for each in self._edits]
        rows = np.array([hashes(each, token_ids) for each in forms for hashes in (document_hashes, loose_hashes)])
        is_emptied = [[not any(map(len, record)) for record in zip(*each.columns, strict=True)] for each in forms]
        return np.where(np.repeat(is_emptied, 2, axis=0), rows[0], rows)  # or all that c4 empties would match

    def with_variants(self, banned: Hashes, asked: Hashes) -> tuple[Hashes, Hashes]:
        """A copy with other spacing has a hash of its own, under which a run may have been given it.
        Also returns those of the sorted hashes `asked` that no file holds any longer."""
        variants, is_there = [banned], np.zeros(len(asked), bool)
        for batch, forms in self.forms([*self._shards], ()):
            is_banned = are_among(forms.ravel(), banned).reshape(forms.shape).any(axis=0)
            variants.append(forms[:, is_banned].ravel())
            is_there |= found_in(asked, [forms.ravel()])
            file, layout = batch.shard.file, batch.shard.layout
            self.holders |= dict.fromkeys(place_of(file.path, at)[0] for at in batch.numbers[is_banned].tolist())
            if is_banned.any() and layout and layout.file != file and layout.file.path.startswith(self._cache.folder):
                self.copies.add(layout.file.path)
        return np.unique(joined(variants)), asked[~is_there]


def _given_by_path(registry: Registry, runs: Sequence[Taught]) -> dict[str, list[Hashes]]:
    """To the model or to its gate. Those files may have been changed or deleted since."""
    of_gates = (read_ledger(f"{registry.gate_ledgers}/{x}") for x in storage.list_folder(registry.gate_ledgers).folders)
    given = [each for run in runs for each in run.hashes_by_file()]
    given += [each for ledger, hashes in filter(None, of_gates) for each in split_by_file(ledger.files, hashes)]
    by_path: dict[str, list[Hashes]] = {file.path: [] for run in runs for file in run.files}
    for file, hashes in given:
        by_path.setdefault(file.path, []).append(hashes)
    return by_path


def _ban(request: Request, search: _Search, given: dict[str, list[Hashes]], old: Hashes) -> Ban:
    data = search.add_the_data()
    named = [*data] if request.conditions and not request.patterns else []
    for pattern in request.patterns:
        named += (shards := search.add_files(pattern))
        if not shards and not any(is_named_by(pattern, path) for path in given):
            raise SettingsError(f"{pattern} names no data that is there, and no file that the model was taught.")
    meant = {path: request.means(path) for path in given}
    to_ask = {path: joined(given[path]) for path, is_meant in meant.items() if is_meant is None}
    for path in sorted(to_ask.keys() - {shard.file.path for split in named for shard in split.shards}):
        named += search.add_files(path)  # an earlier night's, which is no longer part of the data

    forms = [each for _, each in search.forms(named, request.conditions)]
    read = np.unique(joined(each.ravel() for each in forms))
    known = np.setdiff1d(joined(part for path, is_meant in meant.items() if is_meant for part in given[path]), read)
    hashes, gone = search.with_variants(np.unique(joined([read, known, old])), np.unique(joined(to_ask.values())))
    gone = np.setdiff1d(gone, hashes)
    for path, its in to_ask.items():
        if (count := int(are_among(its, gone).sum())) or not (len(its) or storage.stat(path)):
            some = counted(count, "record") if count else "records"
            search.unread[f"{path} no longer holds {some} that the model was given, so --where cannot ask them."] = None
    documents = len(np.unique(joined(each[0] for each in forms))) + len(known)
    return Ban(hashes, documents, [*search.holders], [*search.unread])


def find_ban(request: Request, config: RunConfig, records: Records, runs: Sequence[Taught]) -> Ban:
    registry = Registry.of(config.output)
    old = read_ban(registry.ban_path(records)) if records.ban else joined([])
    with tempfile.TemporaryDirectory() as scratch:
        search = _Search(config, runs, Cache(scratch))
        ban = _ban(request, search, _given_by_path(registry, runs), old)
    if records.ban:  # even a search that bans nothing must not bring back what was erased
        note_for_removal(config.cache_dir, search.copies)
        remove_noted(config.cache_dir)
    if not ban.documents and not records.is_erasing:
        what = " and ".join([*map(str, request.conditions), *request.patterns])
        raise SettingsError(
            f"No document matches {what}, so nothing is forgotten. If they have been deleted from their files, give a "
            f"copy of them with --files. {' '.join(ban.unread[:3])}".rstrip()
        )
    return ban
