"""What the champion's line has seen, and what waits for it, from the registry's files."""

import collections
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from configs.loader import build
from headrace import storage
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.errors import DataError
from headrace.formats.hashing import are_among, document_hashes, without
from headrace.formats.interface import Documents
from headrace.meter import Meter, metered
from headrace.registry import Candidate, Records, Registry
from headrace.run_folder import RunFolder
from headrace.tokenizers.loading import load_tokenizer
from tasks.retraining.hashes import QUEUE, WITHHELD, Hashes, HashFiles, Mask, found_in, joined
from tasks.retraining.night import Night, Selection, selection_of
from tasks.retraining.survey import Rows, Survey, Surveyor, content_ids
from tpu_jobs.huggingface.sources import split_checkpoint
from tpu_jobs.progress import Plan, Progress
from tpu_jobs.protocol.history import outcomes
from tpu_jobs.run_record import RunRecord

log = logging.getLogger(__name__)

_DOCUMENTS_AT_ONCE = 16_000_000
_USUAL_DOCUMENTS_A_SECOND = 2e6


class Novelty(NamedTuple):
    """What a shard holds that the line has not seen. Hashes are distinct and sorted."""

    shard: Shard
    survey: Survey
    rows: Rows  # of its new documents, gate copies among them
    quarantined: Hashes
    has_seen: bool

    @property
    def new(self) -> Hashes:
        return np.unique(self.rows["hash"])

    @property
    def to_train(self) -> Rows:
        is_of_use: Mask = ~self.rows["is_gate_copy"] & (self.rows["length"] > 0)
        return self.rows[is_of_use]

    def with_new_quarantined(self) -> "Novelty":
        return self._replace(rows=self.rows[:0], quarantined=np.union1d(self.quarantined, self.new))


def _groups(surveys: Sequence[Survey]) -> Iterator[range]:
    start = documents = 0
    for at, each in enumerate(surveys, 1):
        documents += each.documents
        if documents >= _DOCUMENTS_AT_ONCE or at == len(surveys):
            yield range(start, at)
            start, documents = at, 0


def without_repeats(found: Sequence[Novelty]) -> list[Novelty]:
    """A new document that several shards bring is left to the first of them."""
    hashes = [each.new for each in found]
    is_first = np.zeros(sum(map(len, hashes)), bool)
    with metered("finding repeats", len(is_first), "documents", _USUAL_DOCUMENTS_A_SECOND):
        is_first[np.unique(joined(hashes), return_index=True)[1]] = True
    ends = np.cumsum([*map(len, hashes)], dtype=np.int64)
    return [
        each._replace(rows=each.rows[are_among(each.rows["hash"], its[is_first[end - len(its) : end]])])
        for each, its, end in zip(found, hashes, ends, strict=True)
    ]


def is_unchanged(shard: Shard) -> bool:
    files = {shard.file, shard.layout.file if shard.layout else shard.file}
    same_time = shard.change_time in (None, storage.change_time(shard.file))
    return same_time and all(file == storage.stat(file.path) for file in files)


class Line:
    """The champion and the models that it descends from."""

    def __init__(self, registry: Registry, records: Records, champion: Candidate) -> None:
        self._records = records
        self._run_names = [each.run_name for each in records.line_of(champion)]
        self.champion = champion
        self.since_champion = records.since(champion)
        self.folder = registry.run_folder(champion)
        self.files = HashFiles(registry.hashes)

    def hashes(self, *endings: str) -> Iterator[Hashes]:
        return self.files.read(self.files.whole(name + ending for name in self._run_names for ending in endings))

    def _surveys_of_its_data(self, data: Split, surveyor: Surveyor) -> list[Survey]:
        """As far as it is still there, or was delivered again."""
        then = Manifest.load_if_present(self.folder.manifest)
        if not then:
            return []
        its_digests = {shard.digest for shard in then.train.shards if shard.digest}
        delivered = {shard.digest for shard in data.shards if shard.digest}
        again = data.only(lambda shard: shard.digest in its_digests)
        still_there = then.train.only(lambda shard: shard.digest not in delivered and is_unchanged(shard))
        is_same_kind = still_there.columns.token_ids == data.columns.token_ids
        return surveyor.survey(again) + (surveyor.survey(still_there) if is_same_kind else [])

    def write_missing_hashes(self, data: Split, surveyor: Surveyor) -> None:
        """Of a champion that left none: one promoted by hand, or one of 0.1.0.
        A run has one file, so it may also hold those of another checkpoint."""
        name = self.champion.run_name
        steps = {each.step for each in self._records.candidates if each.run_name == name}
        if name in self.files and len(steps) == 1:
            return
        try:
            reached = reached_hashes(self.folder, self.champion.step)
        except (DataError, FileNotFoundError) as error:
            log.info("%s", f"What the champion's steps reached cannot be told, so all of the data is new: {error}")
            reached = joined([])
        if reached is None:
            self.files.write(name, (each.rows()["hash"] for each in self._surveys_of_its_data(data, surveyor)))
        else:
            self.files.write(name, [reached])

    def not_wholly_seen(self, data: Split) -> Split:
        """The shards whose documents have to be looked up."""
        selection = selection_of(self.folder) if self.champion.effort else None
        seen = set(selection.seen_shards if selection else ())
        ids = dict(zip(data.shards, content_ids(data), strict=True))
        return data.only(lambda shard: ids[shard] not in seen)

    def novelties(
        self, shards: Sequence[Shard], surveys: Sequence[Survey], withheld: Hashes
    ) -> tuple[list[Novelty], set[str]]:
        """And the quarantined paths whose documents these shards hold. Only what is not seen stays in memory."""
        found = []
        paths = set()
        documents = sum(each.documents for each in surveys)
        meter = Meter("finding what is new", documents, "documents", _USUAL_DOCUMENTS_A_SECOND)
        for group in _groups(surveys):
            rows = [surveys[at].rows() for at in group]
            unseen = np.unique(joined(each["hash"] for each in rows))
            with meter.piece(sum(map(len, rows))):
                unseen = unseen[~found_in(unseen, self.hashes("", WITHHELD))]
            is_held = np.zeros(len(unseen), bool)
            for entry in self._records.quarantine:
                of_entry = found_in(unseen, self.files.read(entry.hashes))
                if of_entry.any():
                    is_held |= of_entry
                    paths.add(entry.path)
            held, new = unseen[is_held], unseen[~is_held]
            for at, its in zip(group, rows, strict=True):
                new_rows = its[are_among(its["hash"], new)]
                new_rows["is_gate_copy"] = are_among(new_rows["hash"], withheld)
                hashes = np.unique(its["hash"])
                has_seen = not are_among(hashes, unseen).all()
                found.append(Novelty(shards[at], surveys[at], new_rows, hashes[are_among(hashes, held)], has_seen))
        return found, paths

    def queue(self, would_end_alike: Callable[[Candidate], bool]) -> Iterator[Hashes]:
        """The documents that earlier nights have met, the newest first. Those of a candidate that failed count only
        if another try `would_end_alike`; otherwise they are news again."""
        since = reversed(self.since_champion)
        tried = (each for each in since if each.decision in ("promoted", "rolled_back") or would_end_alike(each))
        return self.files.read(part for each in tried for part in self.files.queue_of(each.run_name))

    def unseen_among(self, documents: Documents, token_ids: bool) -> Documents:
        distinct, places = np.unique(document_hashes(documents, token_ids), return_inverse=True)
        seen = self.files.whole(self._run_names)
        with metered("comparing with earlier nights", sum(each.documents for each in seen), "documents"):
            is_seen = found_in(distinct, self.files.read(seen))
        return documents.only(~is_seen[places])


# Which documents a run's steps reached, from the place in the data that its checkpoint holds.


def _shards_of(split: Split) -> Iterator[tuple[str, Iterator[Documents]]]:
    for source in split.sources:
        for shard in source.shards:
            yield shard.file.path, OpenShard(shard, Reading.of(source, split)).read_all()


def _hashes_of_their_texts(given: Iterable[Documents], tokens: Split, texts: Split) -> Iterator[Hashes]:
    """A shard of tokens holds the documents of its shard of text, in their order."""
    positions: dict[str, list[int]] = collections.defaultdict(list)
    for part in given:
        positions[part.path] += part.positions
    withheld = frozenset(texts.withheld)
    for (path, of_tokens), (_, of_texts) in zip(_shards_of(tokens), _shards_of(texts), strict=True):
        if positions[path]:
            hashes = joined(document_hashes(without(part, withheld), False) for part in of_texts)
            yield hashes[np.isin([position for part in of_tokens for position in part.positions], positions[path])]


def reached_hashes(folder: RunFolder, step: int) -> Hashes | None:
    """Sorted. A document counts once every part of it has been in a batch. None: all of the run's data."""
    results = (each.record.result for each in outcomes(folder).values())
    if any(each and (each.steps, each.stopped_by) == (step, "end_of_data") for each in results):
        return None
    from headrace.pipeline.builder import documents_given  # Grain takes a second to import
    from tpu_jobs.objectives import objective_for
    from tpu_jobs.training.pipelines import Pipelines

    record = RunRecord.load(folder.record)
    plan = Plan.load(folder.plan)
    data = Manifest.load(folder.manifest)
    config = build([record.settings])
    progress = Progress.of_checkpoint(folder, step)
    if config.pipeline.dataset_type == "tfds" or not progress.position:  # tf.data's place tells only how many
        return None if progress.tally.get("documents", 0) >= (data.train.records or np.inf) else joined([])
    read = Manifest.load(folder.token_manifest) if config.pipeline.pretokenize else data
    tokenizer = load_tokenizer(folder.tokenizer) if record.tokenizer_fingerprint else None
    rows = objective_for(config, read).rows
    pipelines = Pipelines(config, rows, read, tokenizer, record.architecture.vocab_size).under(plan)
    given = documents_given(pipelines.training(plan.global_batch_size, plan.data_lanes), progress.position)
    if given is None:
        return None
    with metered("finding what the steps reached", progress.tally.get("documents", 0), "documents"):
        if read is data:
            return np.unique(joined(document_hashes(part, data.train.columns.token_ids) for part in given))
        return np.unique(joined(_hashes_of_their_texts(given, read.train, data.train)))


class Reach(NamedTuple):
    """What became of a night's documents."""

    new: int
    replayed: int
    waiting_if_promoted: int
    waiting_otherwise: int


def _count_among(parts: Iterable[Hashes], reached: Hashes) -> int:
    return sum(int(are_among(part, reached).sum()) for part in parts)


def write_reached(night: Night, selection: Selection, step: int) -> Reach:
    """After training: only what the steps reached counts as seen, should the candidate be promoted."""
    files = HashFiles(night.registry.hashes)
    queue = files.queue_of(night.name)
    unseen = selection.unseen_documents or selection.new_documents
    queued = selection.queued_documents or selection.new_documents
    taken = selection.new_documents if selection.leaves_some_out else queued

    def first(count: int) -> Iterator[Hashes]:
        return files.read(each._replace(documents=count) for each in queue)

    reached = reached_hashes(night.config.run_folder, step)
    if reached is None:
        if night.name + QUEUE in files:
            files.write(night.name, first(taken))
        return Reach(selection.new_documents, selection.replayed_documents, queued - taken, unseen)
    new = _count_among(first(selection.new_documents), reached)
    trained = _count_among(first(taken), reached)
    if queue:
        files.write(night.name, (part[are_among(part, reached)] for part in files.read(queue)))
    if trained < taken:  # so only the shards that its parent had wholly seen are known to be
        parent = selection_of(split_checkpoint(night.plan.parent)[0]) if night.plan.parent else None
        seen_shards = set(selection.seen_shards) & set(parent.seen_shards if parent else ())
        night.save_selection(selection.replace(seen_shards=tuple(sorted(seen_shards))))
    replayed = min(max(len(reached) - new, 0), selection.replayed_documents)
    return Reach(new, replayed, queued - trained, unseen)
