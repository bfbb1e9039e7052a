"""What has arrived since the champion: the new documents of each shard, less the junk."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from configs.run_config import RunConfig
from headrace import storage
from headrace.curation.scratch import Workers
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.meter import Meter
from headrace.parallel import map_in_threads
from headrace.registry import Candidate, Cause, HashRange, Quarantined
from headrace.schema import fingerprint
from headrace.storage import File
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport
from tasks.retraining import quarantine
from tasks.retraining.earlier_work import departs_from, had_settings
from tasks.retraining.plan import NightPlan, champions_files
from tasks.retraining.screening import Oddity, Screen, stand_out
from tasks.retraining.seen import Line, Novelty, novelties, without_repeats
from tasks.retraining.survey import (
    BY_SHARD,
    Hashes,
    Survey,
    are_among,
    content_ids,
    first_places,
    gate_runs_in,
    hashes_to_withhold,
    joined,
    survey,
)
from tpu_jobs.progress import Plan


def source_path(shard: Shard) -> str:
    return shard.origin or shard.file.path


def newest_first(shards: Sequence[Shard], delivered: dict[str, File]) -> list[int]:
    """Their numbers, by when they were written, and then from the last name to the first."""
    times = map_in_threads(storage.written_at, [delivered[source_path(shard)] for shard in shards])
    return sorted(range(len(shards)), key=lambda at: (times[at], at), reverse=True)


class Queue(NamedTuple):
    """The documents that the champion's line has not seen, the newest first."""

    hashes: Hashes
    shards: NDArray[np.int64]  # each one's place in `Arrivals.shards`
    batches: NDArray[np.float64]  # about how much of a batch each one fills
    fresh: int  # so many at the start are news. The others have waited.


class Blame(NamedTuple):
    blamed: tuple[Quarantined, ...]
    spared: tuple[Quarantined, ...]
    documents: int  # of the blamed


class Arrivals:
    """`delivered` are the source shards by path. Making it puts plain junk into quarantine."""

    def __init__(
        self,
        config: RunConfig,
        plan: NightPlan,
        champion: Candidate,
        manifest: Manifest,
        delivered: dict[str, File],
        workers: Workers,
    ) -> None:
        self._config, self._plan, self._delivered, self._workers = config, plan, delivered, workers
        self._folder, self.champion, self.manifest = config.registry.run_folder(champion), champion, manifest
        self._earlier_files, self.gates = champions_files(config), plan.to_avoid(config)
        self.line = Line(config.registry, champion)
        self.line.adopt(manifest.train, self.survey)
        is_seen = dict(zip(manifest.train.shards, self.line.are_wholly_seen(manifest.train), strict=True))
        unknown = manifest.train.only(lambda shard: not is_seen[shard])
        surveys = self.survey(unknown)
        self.withheld = hashes_to_withhold(surveys, self.gates, manifest.train, self.line.gate_runs())
        self.gate_runs = gate_runs_in(surveys, self.gates)
        self._found, copied = novelties(unknown.shards, surveys, self.line.knowledge(self.withheld))
        quarantine.note_copies(config, copied)
        has_none_seen = {each.shard for each in self._found if not each.has_seen}
        self.seen = manifest.train.only(lambda shard: shard not in has_none_seen)
        self.unseen = np.unique(joined(part for each in self._found for part in (each.new, each.quarantined)))
        self.held_documents = sum(len(each.quarantined) for each in self._found)
        self.junk = self._take_out_junk()
        self.shards = without_repeats(self._found)

    def survey(self, split: Split) -> list[Survey]:
        return survey(split, self.gates, self.manifest.max_bad_fraction is not None, self._workers)

    @functools.cached_property
    def _screen(self) -> Screen | None:
        if not self.manifest.train.is_plain_text or not self.tokenizer:
            return None
        return Screen(self.manifest.train, self.seen, self.unseen, self.gates, load_tokenizer(self._folder.tokenizer))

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

    def _would_end_alike(self, failed: Candidate) -> bool:
        """Whether tonight would only repeat what it tried."""
        same_gate = failed.gate_scores.keys() == {gate.digest for gate in self._plan.gates.values()}
        same_start = not self._config.registry.read().has_withdrawn_parent(failed)
        return same_gate and same_start and not failed.has_blamed and had_settings(failed, self._config)

    @functools.cached_property
    def _batch_rows(self) -> int:
        """Without a global size it depends on the devices, which the champion's run has seen."""
        plan = Plan.load_if_present(self._folder.plan)
        return self._config.training.global_batch_size or (plan.global_batch_size if plan else 1)

    def _batches(self, new: Novelty) -> NDArray[np.float64]:
        """An estimate for each of a shard's new documents."""
        options, lengths = self._config.pipeline, new.to_train["length"]
        measured = (self._screen and self._screen.profile(new)) or self.tokenizer
        bytes_per_token = measured.bytes_per_token if measured and not self.manifest.train.columns.token_ids else 1
        rows: NDArray[np.float64] = (lengths / bytes_per_token + 1) / options.max_target_length
        if self._config.data.use_dpo:
            rows = np.ones(len(lengths))
        elif options.use_truncation or self._config.data.use_sft:
            rows = np.minimum(rows, 1)
        return (rows if options.packing else np.ceil(rows)) / self._batch_rows

    @functools.cached_property
    def queue(self) -> Queue:
        """Within a shard the last record comes first, as a feed may append to it."""
        with_new = [at for at, each in enumerate(self.shards) if len(each.to_train)]
        order = [with_new[at] for at in newest_first([self.shards[at].shard for at in with_new], self._delivered)]
        hashes = joined(self.shards[at].to_train["hash"][::-1] for at in order)
        shards = np.repeat(np.array(order, np.int64), [len(self.shards[at].to_train) for at in order])
        batches = np.concatenate([np.empty(0), *(self._batches(self.shards[at])[::-1] for at in order)])
        distinct, which = np.unique(hashes, return_inverse=True)
        places = first_places(distinct, self.line.queue(self._would_end_alike))[which]
        by_age = np.argsort(places, kind="stable")
        return Queue(hashes[by_age], shards[by_age], batches[by_age], int((places < 0).sum()))

    @property
    def gate_copies(self) -> Hashes:
        """The new documents that are withheld."""
        return joined(each.rows["hash"][each.rows["is_gate_copy"]] for each in self.shards)

    def seen_shards(self, left: Hashes) -> tuple[str, ...]:
        """Once the line has trained on all that is new, but for the sorted hashes `left`."""
        partly = {x.shard for x in self._found if len(x.quarantined) or are_among(x.rows["hash"], left).any()}
        train = self.manifest.train
        return tuple(id for id, shard in zip(content_ids(train), train.shards, strict=True) if shard not in partly)

    def blame(self, trained_on: Collection[Shard]) -> Blame:
        """A rejection blames a shard only if it stands out from the champion's data, and no setting has changed."""
        arrived = [each for each in self._found if each.shard in trained_on]
        name = self._config.output.run_name
        self.line.files.write(name + BY_SHARD, (each.new for each in arrived))
        oddities = [Oddity(0, "")] * len(arrived)
        if arrived and self._screen and not departs_from(self.champion, self._config):
            oddities = self._screen.oddities(arrived)
        reasons = (f"it was new to {name}, which was rejected, and it stands out: {each.reason}" for each in oddities)
        entries = self._entries(name + BY_SHARD, "rejected", [*zip(arrived, reasons, strict=True)])
        are_odd = stand_out(oddities)
        odd = {each.shard for each in itertools.compress(arrived, are_odd)}
        return Blame(
            tuple(itertools.compress(entries, are_odd)),
            tuple(each for each, is_odd in zip(entries, are_odd, strict=True) if not is_odd),
            sum(len(each.to_train) for each in self.shards if each.shard in odd),
        )
