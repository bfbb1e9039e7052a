"""What the champion's line has seen, and what waits for it, from the registry's files."""

import collections
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from configs.loader import build
from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.errors import DataError
from headrace.formats.hashing import document_hashes, without
from headrace.formats.interface import Documents
from headrace.meter import Meter, metered
from headrace.registry import Candidate, HashRange, Registry
from headrace.run_folder import RunFolder
from headrace.tokenizers.loading import load_tokenizer
from tasks.retraining.plan import NightPlan, selection_of
from tasks.retraining.survey import (
    GATE_RUNS,
    QUEUE,
    WITHHELD,
    Hashes,
    HashFiles,
    Survey,
    are_among,
    content_ids,
    found_in,
    joined,
)
from tpu_jobs.huggingface.sources import split_checkpoint
from tpu_jobs.progress import Plan, Progress
from tpu_jobs.protocol.history import outcomes
from tpu_jobs.run_record import RunRecord

log = logging.getLogger(__name__)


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

    record, plan, data = RunRecord.load(folder.record), Plan.load(folder.plan), Manifest.load(folder.manifest)
    config, progress = build([record.settings]), Progress.of_checkpoint(folder, step)
    if config.pipeline.dataset_type == "tfds" or not progress.position:  # tf.data's place tells only how many
        return None if progress.tally.get("documents", 0) >= (data.train.records or np.inf) else joined([])
    read = Manifest.load(folder.token_manifest) if config.pipeline.pretokenize else data
    tokenizer = load_tokenizer(folder.tokenizer) if record.tokenizer_fingerprint else None
    rows, vocab_size = objective_for(config, read).rows, record.architecture.vocab_size
    pipelines = Pipelines(config, rows, read, tokenizer, vocab_size).under(plan)
    given = documents_given(pipelines.training(plan.global_batch_size, plan.data_lanes), progress.position)
    if given is None:
        return None
    with metered("finding what the steps reached", progress.tally.get("documents", 0), "documents"):
        if read is data:
            return np.unique(joined(document_hashes(part, data.train.columns.token_ids) for part in given))
        return np.unique(joined(_hashes_of_their_texts(given, read.train, data.train)))


# Sorts a shard's documents by what a model knows of them: seen, in quarantine, or new.


ReadHashes = Callable[[], Iterable[Hashes]]  # gives them in parts, and can do so again

_DOCUMENTS_AT_ONCE = 16_000_000
_USUAL_DOCUMENTS_A_SECOND = 2e6


class Knowledge(NamedTuple):
    seen: ReadHashes  # by the champion's line
    quarantined: Mapping[str, ReadHashes]  # by path
    withheld: Hashes


class Novelty(NamedTuple):
    """Of one shard. Hashes are distinct and sorted."""

    shard: Shard
    survey: Survey
    rows: Any  # of its new documents, gate copies among them
    quarantined: Any
    has_seen: bool

    @property
    def new(self) -> Any:
        return np.unique(self.rows["hash"])

    @property
    def to_train(self) -> Any:
        return self.rows[~self.rows["is_gate_copy"] & (self.rows["length"] > 0)]


def _groups(surveys: Sequence[Survey]) -> Iterator[range]:
    start = documents = 0
    for at, each in enumerate(surveys, 1):
        if (documents := documents + each.documents) >= _DOCUMENTS_AT_ONCE or at == len(surveys):
            yield range(start, at)
            start, documents = at, 0


def novelties(shards: Sequence[Shard], surveys: Sequence[Survey], known: Knowledge) -> tuple[list[Novelty], set[str]]:
    """And the quarantined paths whose documents these shards hold. Only what is not seen stays in memory."""
    found, paths = [], set()
    meter = Meter(
        "finding what is new", sum(each.documents for each in surveys), "documents", _USUAL_DOCUMENTS_A_SECOND
    )
    for group in _groups(surveys):
        rows = [surveys[at].rows() for at in group]
        unseen = np.unique(joined(each["hash"] for each in rows))
        with meter.piece(sum(map(len, rows))):
            unseen = unseen[~found_in(unseen, known.seen())]
        is_held = np.zeros(len(unseen), bool)
        for path, its_hashes in known.quarantined.items():
            if (of_path := found_in(unseen, its_hashes())).any():
                is_held |= of_path
                paths.add(path)
        held, new = unseen[is_held], unseen[~is_held]
        for at, its in zip(group, rows, strict=True):
            hashes, unknown = np.unique(its["hash"]), its[are_among(its["hash"], new)]
            unknown["is_gate_copy"] = are_among(unknown["hash"], known.withheld)
            found.append(
                Novelty(
                    shard=shards[at],
                    survey=surveys[at],
                    rows=unknown,
                    quarantined=hashes[are_among(hashes, held)],
                    has_seen=not are_among(hashes, unseen).all(),
                )
            )
    return found, paths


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


def _is_unchanged(shard: Shard) -> bool:
    files = {shard.file, shard.layout.file if shard.layout else shard.file}
    same_time = shard.change_time in (None, storage.change_time(shard.file))
    return same_time and all(file == storage.stat(file.path) for file in files)


class Line:
    def __init__(self, registry: Registry, champion: Candidate) -> None:
        self._records, self._champion = registry.read(), champion
        self._folder, self.files = registry.run_folder(champion), HashFiles(registry.hashes)

    def _surveys_of_its_data(self, data: Split, survey: Callable[[Split], list[Survey]]) -> list[Survey]:
        """As far as it is still there, or was delivered again."""
        if not (then := Manifest.load_if_present(self._folder.manifest)):
            return []
        digests, delivered = ({shard.digest for shard in split.shards} - {None} for split in (then.train, data))
        again = data.only(lambda shard: shard.digest in digests)
        still_there = then.train.only(lambda shard: shard.digest not in delivered and _is_unchanged(shard))
        is_same_kind = still_there.is_plain_text == data.is_plain_text
        return survey(again) + (survey(still_there) if is_same_kind else [])

    def adopt(self, data: Split, survey: Callable[[Split], list[Survey]]) -> None:
        """Writes the hashes of a champion that left none: one promoted by hand, or one of the first release.
        A run has one file, so it may also hold those of another checkpoint."""
        steps = {each.step for each in self._records.candidates if each.run_name == self._champion.run_name}
        if self._champion.run_name in self.files and len(steps) == 1:
            return
        try:
            reached = reached_hashes(self._folder, self._champion.step)
        except (DataError, FileNotFoundError) as error:
            log.info("%s", f"What the champion's steps reached cannot be told, so all of the data is new: {error}")
            reached = joined([])
        if reached is None:
            surveys = self._surveys_of_its_data(data, survey)
            self.files.write(self._champion.run_name, (each.rows()["hash"] for each in surveys))
        else:
            self.files.write(self._champion.run_name, [reached])

    def are_wholly_seen(self, data: Split) -> list[bool]:
        """For each shard. False only means that its documents have to be looked up."""
        selection = selection_of(self._folder) if self._champion.effort else None
        seen = {*selection.seen_shards} if selection else set()
        return [each in seen for each in content_ids(data)]

    def gate_runs(self) -> Iterator[Hashes]:
        line = self._records.line_of(self._champion)
        return self.files.read(self.files.whole(each.run_name + GATE_RUNS for each in line))

    def knowledge(self, withheld: Hashes) -> Knowledge:
        records, files = self._records, self.files
        line = files.whole(each.run_name + kind for each in records.line_of(self._champion) for kind in ("", WITHHELD))
        held = {each.path: functools.partial(files.read, each.hashes) for each in records.quarantine if each.hashes}
        return Knowledge(lambda: files.read(line), held, withheld)

    def queue(self, would_end_alike: Callable[[Candidate], bool]) -> Iterator[Hashes]:
        """The documents that earlier nights have met, the newest first. Those of a candidate that failed count only
        if another try `would_end_alike`; otherwise they are news again."""
        since = reversed(self._records.since(self._champion))
        tried = (each for each in since if each.decision in ("promoted", "rolled_back") or would_end_alike(each))
        return self.files.read(part for each in tried for part in _queue_of(self.files, each.run_name))


def _queue_of(files: HashFiles, run_name: str) -> list[HashRange]:
    return files.whole([run_name + QUEUE]) or files.whole([run_name])


class Reach(NamedTuple):
    """What became of a night's documents."""

    new: int
    replayed: int
    waiting_if_promoted: int
    waiting_otherwise: int


def _count_among(parts: Iterable[Hashes], reached: Hashes) -> int:
    return sum(int(are_among(part, reached).sum()) for part in parts)


def note_reach(config: RunConfig, plan: NightPlan, step: int) -> Reach:
    """After training: only what the steps reached counts as seen, should the candidate be promoted."""
    selection, name, files = plan.selection, config.output.run_name, HashFiles(config.registry.hashes)
    assert selection is not None
    new, replayed = selection.new_documents, selection.replayed_documents
    unseen, queued = selection.unseen_documents or new, selection.queued_documents or new
    reached, queue = reached_hashes(config.run_folder, step), _queue_of(files, name)

    def first(count: int) -> Iterator[Hashes]:
        return files.read(each._replace(documents=count) for each in queue)

    taken = new if selection.leaves_some_out else queued
    if reached is None:
        if name + QUEUE in files:
            files.write(name, first(taken))
        return Reach(new, replayed, queued - taken, unseen)
    new, trained = _count_among(first(new), reached), _count_among(first(taken), reached)
    if queue:
        files.write(name, (part[are_among(part, reached)] for part in files.read(queue)))
    if trained < taken:
        earlier = selection_of(split_checkpoint(plan.parent)[0]) if plan.parent else None
        seen_shards = tuple(sorted({*selection.seen_shards} & {*(earlier.seen_shards if earlier else ())}))
        plan.replace(selection=selection.replace(seen_shards=seen_shards)).save(config.run_folder.retraining)
    return Reach(new, min(max(len(reached) - new, 0), replayed), queued - trained, unseen)


def unseen_texts(registry: Registry, champion: Candidate, texts: list[bytes]) -> list[bytes]:
    files, line = HashFiles(registry.hashes), registry.read().line_of(champion)
    hashes, places = np.unique(document_hashes(Documents([texts], [0] * len(texts), []), False), return_inverse=True)
    seen = files.whole(each.run_name for each in line)
    with metered("comparing with earlier nights", sum(each.documents for each in seen), "documents"):
        is_seen = found_in(hashes, files.read(seen))
    return [*itertools.compress(texts, ~is_seen[places])]
