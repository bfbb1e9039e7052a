"""What the champion's line has seen, from the registry's files."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace import storage
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Documents
from headrace.meter import metered
from headrace.retraining.hash_files import HashFiles, found_in
from headrace.retraining.novelty import Knowledge
from headrace.retraining.survey import Survey, content_ids
from headrace.stores.candidates import Candidate
from headrace.stores.registry import Registry
from tasks.retraining.plan import selection_of


def _is_unchanged(shard: Shard) -> bool:
    files = {shard.file, shard.layout.file if shard.layout else shard.file}
    same_time = shard.change_time in (None, storage.change_time(shard.file))
    return same_time and all(file == storage.stat(file.path) for file in files)


class Line:
    """`survey` is for a champion that left no hashes: one of the first release, or one promoted by hand."""

    def __init__(self, registry: Registry, champion: Candidate, data: Split, survey: Callable[[Split], list[Survey]]):
        self._records, self._champion = registry.read(), champion
        self._folder, self.files = registry.run_folder(champion), HashFiles(registry.hashes)
        self._selection = selection_of(self._folder)
        self._adopted = [] if champion.run_name in self.files else self._surveys_of_its_data(data, survey)

    def _surveys_of_its_data(self, data: Split, survey: Callable[[Split], list[Survey]]) -> list[Survey]:
        """As far as it is still there, or was delivered again."""
        if not (then := Manifest.load_if_present(self._folder.manifest)):
            return []
        digests, delivered = ({shard.digest for shard in split.shards} - {None} for split in (then.train, data))
        again = data.only(lambda shard: shard.digest in digests)
        still_there = then.train.only(lambda shard: shard.digest not in delivered and _is_unchanged(shard))
        is_same_kind = still_there.is_plain_text == data.is_plain_text
        return survey(again) + (survey(still_there) if is_same_kind else [])

    def adopted_hashes(self) -> Iterator[Any]:
        return (each.rows()["hash"] for each in self._adopted)

    def are_wholly_seen(self, data: Split) -> list[bool]:
        """For each shard. False only means that its documents have to be looked up."""
        seen = {*self._selection.seen_shards} if self._selection and self._champion.run_name in self.files else set()
        return [each in seen for each in content_ids(data)]

    def knowledge(self) -> Knowledge:
        records, files = self._records, self.files
        line = files.whole(each.run_name for each in records.line_of(self._champion))
        later = files.whole(each.run_name for each in records.since(self._champion) if each.decision == "rolled_back")
        held = {each.path: functools.partial(files.read, each.hashes) for each in records.quarantine if each.hashes}
        return Knowledge(
            lambda: itertools.chain(files.read(line), self.adopted_hashes()), lambda: files.read(later), held
        )


def unseen_texts(registry: Registry, champion: Candidate, texts: list[bytes]) -> list[bytes]:
    files, line = HashFiles(registry.hashes), registry.read().line_of(champion)
    hashes, places = np.unique(document_hashes(Documents([texts], [0] * len(texts), []), False), return_inverse=True)
    seen = files.whole(each.run_name for each in line)
    with metered("comparing with earlier nights", sum(each.documents for each in seen), "documents"):
        is_seen = found_in(hashes, files.read(seen))
    return [*itertools.compress(texts, ~is_seen[places])]
