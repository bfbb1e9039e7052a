"""What has arrived since the champion: the new documents of each shard, less the junk."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from configs.run_config import RunConfig
from headrace.curation.workers import Workers
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.errors import counted
from headrace.growth import fingerprint
from headrace.meter import Meter
from headrace.retraining.gate_copies import GateSets
from headrace.retraining.hash_files import are_among, joined
from headrace.retraining.novelty import Novelty, novelties, without_repeats
from headrace.retraining.profiles import stand_out
from headrace.retraining.survey import Survey, content_ids, survey
from headrace.storage import File
from headrace.stores.candidates import Candidate
from headrace.stores.quarantine import Cause, HashRange, Quarantined
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport
from tasks.retraining import quarantine
from tasks.retraining.knowledge import Line
from tasks.retraining.plan import champions_files
from tasks.retraining.screening import Screen


def source_path(shard: Shard) -> str:
    return shard.origin or shard.file.path


class Arrivals:
    """`delivered` are the source shards by path. Making it puts plain junk into quarantine."""

    def __init__(
        self,
        config: RunConfig,
        champion: Candidate,
        manifest: Manifest,
        delivered: dict[str, File],
        gates: GateSets,
        workers: Workers,
    ) -> None:
        self._config, self._delivered, self._gates, self._workers = config, delivered, gates, workers
        self._folder, self.champion, self.manifest = config.registry.run_folder(champion), champion, manifest
        self._earlier_files = champions_files(config)
        self.line = Line(config.registry, champion, manifest.train, self.survey)
        is_seen = dict(zip(manifest.train.shards, self.line.are_wholly_seen(manifest.train), strict=True))
        unknown = manifest.train.only(lambda shard: not is_seen[shard])
        self._found, copied = novelties(unknown.shards, self.survey(unknown), self.line.knowledge())
        quarantine.note_copies(config, copied)
        has_none_seen = {each.shard for each in self._found if not each.has_seen}
        self.seen = manifest.train.only(lambda shard: shard not in has_none_seen)
        self.unseen = np.unique(joined(part for each in self._found for part in (each.new, each.quarantined)))
        self.held_documents = sum(len(each.quarantined) for each in self._found)
        self.junk = self._take_out_junk()
        self.shards = without_repeats(self._found)

    def survey(self, split: Split) -> list[Survey]:
        return survey(split, self._gates, self.manifest.max_bad_fraction is not None, self._workers)

    @functools.cached_property
    def _screen(self) -> Screen | None:
        if not self.manifest.train.is_plain_text or not self.tokenizer:
            return None
        return Screen(self.manifest.train, self.seen, self.unseen, self._gates, load_tokenizer(self._folder.tokenizer))

    @functools.cached_property
    def tokenizer(self) -> TokenizerReport | None:
        """The champion's."""
        return TokenizerReport.load_if_present(self._folder.tokenizer_report)

    def _entries(self, name: str, cause: Cause, chosen: Sequence[tuple[Novelty, str]]) -> list[Quarantined]:
        """For shards whose hashes stand in this order at the start of the file `name`."""
        entries, start = [], 0
        for each, reason in chosen:
            entry = quarantine.entry_for(self._config, self._delivered[source_path(each.shard)], cause, reason)
            hashes, was_there = HashRange(name, start, len(each.new)), (entry.path, entry.size) in self._earlier_files
            entries.append(entry.replace(hashes=(hashes,), is_whole=not each.has_seen and not was_there))
            start += hashes.documents
        return entries

    def _why_junk(self, new: Novelty) -> str | None:
        return self._screen.junk(new) if len(new.to_train) and self._screen else None

    def _take_out_junk(self) -> list[Quarantined]:
        released = self._config.registry.read().released
        why_junk = Meter("looking for junk", len(self._found), "shards").counting(self._why_junk)
        faulty = [(each, fault) for each in self._found if (fault := why_junk(each))]
        name = f"junk-{fingerprint([each.survey.file for each, _ in faulty], self._folder.path)}"
        entries = self._entries(name, "junk", faulty)
        junk = {
            each.shard: entry for (each, _), entry in zip(faulty, entries, strict=True) if entry.content not in released
        }
        if junk:
            self.line.files.write(name, (each.new for each, _ in faulty))
            quarantine.add(self._config, [*junk.values()])
        whole = {entry.path for entry in junk.values() if entry.is_whole}
        self.manifest = quarantine.without_paths(self.manifest, whole)
        self._found = [
            each._replace(rows=each.rows[:0], quarantined=np.union1d(each.quarantined, each.new))
            if each.shard in junk
            else each
            for each in self._found
            if source_path(each.shard) not in whole
        ]
        return [*junk.values()]

    @property
    def documents(self) -> int:
        return sum(len(each.to_train) for each in self.shards)

    @property
    def withdrawn_documents(self) -> int:
        """Those of the new ones that a model had seen before it was rolled back."""
        return sum(int(are_among(each.to_train["hash"], each.withdrawn).sum()) for each in self.shards)

    @property
    def gate_copies(self) -> int:
        return sum(int(each.rows["is_gate_copy"].sum()) for each in self.shards)

    def tokens(self, new: Novelty, rows: Any) -> float:
        """An estimate for some of a shard's new documents."""
        size = int(rows["length"].sum(dtype=np.int64))
        profile = self._screen.profile(new) if size and self._screen else None
        return size / profile.bytes_per_token if profile else size

    def _with_new(self) -> list[Novelty]:
        return [each for each in self._found if len(each.to_train)]

    def hashes(self) -> Iterable[Any]:
        """What a candidate that continues the champion adds to its line. The shards with new ones come first."""
        others = (each for each in self._found if not len(each.to_train))
        return itertools.chain((each.new for each in (*self._with_new(), *others)), self.line.adopted_hashes())

    def seen_shards(self) -> tuple[str, ...]:
        """Once it has."""
        partly, train = {each.shard for each in self._found if len(each.quarantined)}, self.manifest.train
        return tuple(id for id, shard in zip(content_ids(train), train.shards, strict=True) if shard not in partly)

    def blamed_and_spared(self) -> tuple[tuple[Quarantined, ...], tuple[Quarantined, ...]]:
        """A rejection blames the shards that stand out among those with new documents, or else all of those."""
        arrived, name = self._with_new(), self._config.output.run_name
        reason = f"it was new to {name}, which was rejected"
        oddities = self._screen.oddities(arrived) if len(arrived) > 1 and self._screen else []
        if not any(are_odd := stand_out(oddities)):
            return tuple(self._entries(name, "rejected", [(each, reason) for each in arrived])), ()
        among = f"{reason}, and it stands out among {counted(len(arrived), 'new shard')}"
        reasons = [f"{among}: {each.reason}" for each in oddities]
        entries = self._entries(name, "rejected", [*zip(arrived, reasons, strict=True)])
        blamed = tuple(itertools.compress(entries, are_odd))
        return blamed, tuple(each for each, is_odd in zip(entries, are_odd, strict=True) if not is_odd)
