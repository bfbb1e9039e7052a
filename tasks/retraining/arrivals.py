"""What has arrived since the champion: the new documents of each shard, less the junk, in the order of their turn."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace import storage
from headrace.datasets.manifest import Manifest, Shard
from headrace.formats.hashing import are_among
from headrace.meter import Meter
from headrace.parallel import map_in_threads
from headrace.registry import Candidate, Cause, HashRange, Quarantined
from headrace.schema import fingerprint
from headrace.storage import File
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport
from tasks.retraining.earlier_work import departs_from, had_settings
from tasks.retraining.hashes import GATE_RUNS, WITHHELD, Hashes, Mask, first_places, joined
from tasks.retraining.night import Night
from tasks.retraining.quarantine import entry_for, source_path, without_paths
from tasks.retraining.screening import Oddity, Screen, stand_out
from tasks.retraining.seen import Line, Novelty, without_repeats
from tasks.retraining.survey import Surveyor, content_ids
from tpu_jobs.progress import Plan

Delivered = Mapping[str, File]  # the source shards, by path


def newest_first(shards: Sequence[Shard], delivered: Delivered) -> list[int]:
    """Their numbers, by when they were written, and then from the last name to the first."""
    times = map_in_threads(storage.written_at, [delivered[source_path(shard)] for shard in shards])
    return sorted(range(len(shards)), key=lambda at: (times[at], at), reverse=True)


class Queue(NamedTuple):
    """The documents that the champion's line has not seen, the newest first."""

    hashes: Hashes
    shards: NDArray[np.int64]  # each one's place in `Arrivals.shards`
    batches: NDArray[np.float64]  # about how much of a batch each one fills
    fresh: int  # so many at the start are news. The others have waited.


class Junk(NamedTuple):
    entries: list[Quarantined]
    file_name: str
    hashes: list[Hashes]  # the entries point into a file of these


class Blame(NamedTuple):
    blamed: tuple[Quarantined, ...]
    spared: tuple[Quarantined, ...]
    documents: int  # of the blamed
    hashes: list[Hashes]  # the entries point into a file of these


class Arrivals:
    """It only reads the registry. `junk` and `blame` say what should go into quarantine."""

    def __init__(self, night: Night, line: Line, manifest: Manifest, delivered: Delivered, surveyor: Surveyor) -> None:
        self._night = night
        self._delivered = delivered
        self._champions_files = night.champions_files()
        self._tokenizer_report = TokenizerReport.load_if_present(line.folder.tokenizer_report)
        self.line = line
        self.surveyor = surveyor
        self.manifest = manifest  # less the junk, once that is known
        self._kinds = {shard: manifest.train.kind_of(each) for each in manifest.train.sources for shard in each.shards}

        unknown = line.not_wholly_seen(manifest.train)
        surveys = surveyor.survey(unknown)
        withheld = surveyor.hashes_to_withhold(surveys, manifest.train, line.hashes(GATE_RUNS))
        self.gate_runs = surveyor.gate_runs_in(surveys)
        self._found, self.copied_paths = line.novelties(unknown.shards, surveys, withheld)
        has_none_seen = {each.shard for each in self._found if not each.has_seen}
        self.seen = manifest.train.only(lambda shard: shard not in has_none_seen)
        self.unseen = np.unique(joined(part for each in self._found for part in (each.new, each.quarantined)))
        self.held_documents = sum(len(each.quarantined) for each in self._found)
        self.junk = self._set_junk_aside()
        self.shards = without_repeats(self._found)

    @functools.cached_property
    def _screen(self) -> Screen | None:
        if not self.manifest.train.has_text or not self._tokenizer_report:
            return None
        texts, tokenizer = self.manifest.train.only_text(), load_tokenizer(self.line.folder.tokenizer)
        return Screen(texts, self.seen.only_text(), self.unseen, self.surveyor.gates.of_text, tokenizer)

    def _entries(self, file_name: str, cause: Cause, reasons: Sequence[tuple[Novelty, str]]) -> list[Quarantined]:
        """For shards whose new hashes will stand in this order in that file."""
        entries = []
        start = 0
        for each, reason in reasons:
            entry = entry_for(self._night.config, self._delivered[source_path(each.shard)], cause, reason)
            hashes = HashRange(file_name, start, len(each.new))
            was_there = (entry.path, entry.size) in self._champions_files
            entries.append(entry.replace(hashes=(hashes,), is_whole=not each.has_seen and not was_there))
            start += hashes.documents
        return entries

    def _why_junk(self, new: Novelty) -> str | None:
        return self._screen.junk(new) if len(new.to_train) and self._screen else None

    def _set_junk_aside(self) -> Junk:
        why_junk = Meter("looking for junk", len(self._found), "shards").counting(self._why_junk)
        faulty = [(each, fault) for each in self._found if (fault := why_junk(each))]
        file_name = f"junk-{fingerprint([each.survey.file for each, _ in faulty], self.line.folder.path)}"
        entries = zip(faulty, self._entries(file_name, "junk", faulty), strict=True)
        junk = {each.shard: entry for (each, _), entry in entries if entry.content not in self._night.records.released}
        whole = {entry.path for entry in junk.values() if entry.is_whole}
        self.manifest = without_paths(self.manifest, whole)
        rest = (each for each in self._found if source_path(each.shard) not in whole)
        self._found = [each.with_new_quarantined() if each.shard in junk else each for each in rest]
        return Junk(list(junk.values()), file_name, [each.new for each, _ in faulty])

    def _would_end_alike(self, failed: Candidate) -> bool:
        """Whether tonight would only repeat what it tried."""
        night = self._night
        same_gate = failed.gate_scores.keys() == {gate.digest for gate in night.gates.values()}
        same_start = failed.decision != "withdrawn" and not night.records.has_withdrawn_parent(failed)
        return same_gate and same_start and not failed.has_blamed and had_settings(failed, night.config)

    @functools.cached_property
    def _batch_rows(self) -> int:
        """Without a global size it depends on the devices, which the champion's run has seen."""
        plan = Plan.load_if_present(self.line.folder.plan)
        return self._night.config.training.global_batch_size or (plan.global_batch_size if plan else 1)

    def _batches(self, new: Novelty) -> NDArray[np.float64]:
        """An estimate for each of a shard's new documents."""
        config = self._night.config
        lengths = new.to_train["length"]
        measured = (self._screen and self._screen.profile(new)) or self._tokenizer_report
        bytes_per_token = measured.bytes_per_token if measured and not self.manifest.train.columns.token_ids else 1
        rows: NDArray[np.float64] = (lengths / bytes_per_token + 1) / config.pipeline.max_target_length
        if self._kinds[new.shard] == "pairs":
            rows = np.ones(len(lengths))
        elif config.pipeline.use_truncation or self._kinds[new.shard] == "conversations":
            rows = np.minimum(rows, 1)
        return (rows if config.pipeline.packing else np.ceil(rows)) / self._batch_rows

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

    def fresh_files(self) -> list[File]:
        """Those that brought the news."""
        numbers = np.unique(self.queue.shards[: self.queue.fresh])
        return [self._delivered[source_path(self.shards[at].shard)] for at in numbers]

    @functools.cached_property
    def once_withheld(self) -> Hashes:
        """They count as seen, though no run of the line was given them."""
        return np.unique(joined(self.line.hashes(WITHHELD)))

    @property
    def gate_copies(self) -> Hashes:
        """The new documents that are withheld."""
        return joined(each.rows["hash"][each.rows["is_gate_copy"]] for each in self.shards)

    def seen_shards(self, left: Hashes) -> tuple[str, ...]:
        """Once the line has trained on all that is new, but for the sorted hashes `left`."""
        partly = {x.shard for x in self._found if len(x.quarantined) or are_among(x.rows["hash"], left).any()}
        train = self.manifest.train
        return tuple(id for id, shard in zip(content_ids(train), train.shards, strict=True) if shard not in partly)

    def blame(self, is_taken: Mask, file_name: str) -> Blame:
        """For a night that takes these documents of the queue. A rejection blames a shard only if it stands out from
        the champion's data, and no setting has changed."""
        trained_on = {self.shards[at].shard for at in np.unique(self.queue.shards[is_taken])}
        arrived = [each for each in self._found if each.shard in trained_on]
        oddities = [Oddity(0, "")] * len(arrived)
        if arrived and self._screen and not departs_from(self.line.champion, self._night.config):
            oddities = self._screen.oddities(arrived)
        why = f"it was new to {self._night.name}, which was rejected, and it stands out"
        reasons = [(each, f"{why}: {oddity.reason}") for each, oddity in zip(arrived, oddities, strict=True)]
        entries = self._entries(file_name, "rejected", reasons)
        are_odd = stand_out(oddities)
        odd = {each.shard for each in itertools.compress(arrived, are_odd)}
        return Blame(
            blamed=tuple(itertools.compress(entries, are_odd)),
            spared=tuple(each for each, is_odd in zip(entries, are_odd, strict=True) if not is_odd),
            documents=sum(len(each.to_train) for each in self.shards if each.shard in odd),
            hashes=[each.new for each in arrived],
        )
