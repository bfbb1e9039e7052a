"""Makes a night's training data: all of the data where it lies, or a copy of what is new with some replay."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from configs.run_config import RunConfig
from headrace.curation.gate_copies import GateSets
from headrace.curation.scratch import Workers
from headrace.datasets.manifest import Manifest, Shard, Source, Split
from headrace.datasets.shard_reading import Reading
from headrace.schema import fingerprint
from headrace.storage import File
from tasks.retraining.arrivals import Arrivals, newest_first
from tasks.retraining.copying import Choice, copy_choices, copy_replay
from tasks.retraining.plan import Selection
from tasks.retraining.survey import (
    GATE_RUNS,
    QUEUE,
    WITHHELD,
    Hashes,
    HashFiles,
    Survey,
    are_among,
    content_ids,
    gate_runs_in,
    hashes_to_withhold,
    joined,
)

_MOST_OVERWEIGHT = 4
_SHARE_OF_THE_STEPS = 0.95  # tokens are only estimated, and a document that the steps cut short is trained again


def _trainable(surveys: list[Survey], left_out: Hashes) -> Iterator[Hashes]:
    for each in surveys:
        rows = each.rows()[::-1]
        yield rows["hash"][(rows["length"] > 0) & ~are_among(rows["hash"], left_out)]


def _withheld(surveys: list[Survey], withheld: Hashes) -> Hashes:
    """One for each such document."""
    hashes = (each.rows()["hash"] for each in surveys) if len(withheld) else ()
    return joined(part[are_among(part, withheld)] for part in hashes)


def _withholding(train: Split, hashes: Hashes) -> Split:
    return train.replace(withheld=tuple(np.unique(hashes).tolist()))


def _copied(config: RunConfig, arrivals: Arrivals, choices: list[Choice], workers: Workers) -> dict[Shard, Shard]:
    copies = copy_choices(choices, config.run_folder.data, arrivals.manifest.max_bad_fraction is not None, workers)
    return {choice.shard: copy for choice, copy in zip(choices, copies, strict=True) if copy.records}


def _of_copies(train: Split, parts: list[list[Shard]], weights: list[float]) -> Split:
    sources = (
        Source(format="tfrecord", shards=tuple(shards), weight=weight, part=source.part)
        for source, shards, weight in zip(train.sources, parts, weights, strict=True)
    )
    return train.with_sources(sources).replace(holdout_fraction=0.0)


def _readings(train: Split) -> dict[Shard, Reading]:
    return {shard: Reading.of(source, train) for source in train.sources for shard in source.shards}


def _note_gate_runs(files: HashFiles, run_name: str, runs: Hashes) -> None:
    if len(runs):  # on most nights there are none
        files.write(run_name + GATE_RUNS, [runs])


def first_night(
    config: RunConfig, manifest: Manifest, surveys: list[Survey], gates: GateSets, delivered: dict[str, File]
) -> Selection:
    train, name, files = manifest.train, config.output.run_name, HashFiles(config.registry.hashes)
    withheld = _withheld(surveys, hashes_to_withhold(surveys, gates, train))
    in_order = [surveys[at] for at in newest_first(train.shards, delivered)]
    files.write(name + QUEUE, _trainable(in_order, np.unique(withheld)))
    files.write(name + WITHHELD, [withheld])
    _note_gate_runs(files, name, gate_runs_in(surveys, gates))
    (queue,) = files.whole([name + QUEUE])
    return Selection(
        trained_on="all",
        train=_withholding(train, withheld),
        new_documents=queue.documents,
        replayed_documents=0,
        unseen_documents=queue.documents,
        queued_documents=queue.documents,
        withheld_documents=len(withheld),
        data_fingerprint=manifest.content_fingerprint,
        seen_shards=tuple(content_ids(train)),
    )


def _selection(
    config: RunConfig, arrivals: Arrivals, train: Split, is_taken: NDArray[np.bool_], replayed: int, others: Hashes
) -> Selection:
    """`is_taken` is for each document of the queue. `others` are new only to a line that starts anew."""
    queue, name, data = arrivals.queue, config.output.run_name, arrivals.manifest.content_fingerprint
    if any(len(each.quarantined) for each in arrivals.shards):  # after a release, the same shards are other data
        data = fingerprint(data, "less the quarantine")
    arrivals.line.files.write(name + QUEUE, [queue.hashes[is_taken], queue.hashes[~is_taken], others])
    arrivals.line.files.write(name + WITHHELD, [arrivals.gate_copies])
    _note_gate_runs(arrivals.line.files, name, arrivals.gate_runs)
    blame = arrivals.blame({arrivals.shards[at].shard for at in np.unique(queue.shards[is_taken])})
    return Selection(
        trained_on="all",
        train=train,
        new_documents=int(is_taken.sum()),
        replayed_documents=replayed,
        unseen_documents=len(is_taken),
        queued_documents=len(is_taken) + len(others),
        withheld_documents=len(arrivals.gate_copies),
        data_fingerprint=data,
        to_blame=blame.blamed,
        spared=blame.spared,
        blamed_documents=blame.documents,
        seen_shards=arrivals.seen_shards(np.unique(queue.hashes[~is_taken])),
    )


def all_of_it(config: RunConfig, arrivals: Arrivals, workers: Workers) -> Selection:
    train, held = arrivals.manifest.train, np.unique(joined(each.quarantined for each in arrivals.shards))
    surveys = arrivals.survey(train)
    withheld = _withheld(surveys, hashes_to_withhold(surveys, arrivals.gates, train))
    if len(held):  # they lie among other documents, and a reader takes whole shards
        choices = [Choice(shard, reading, held, False) for shard, reading in _readings(train).items()]
        copies = _copied(config, arrivals, choices, workers)
        parts = [[copies[shard] for shard in source.shards if shard in copies] for source in train.sources]
        train = _of_copies(train, parts, [source.weight for source in train.sources])
    not_seen = np.union1d(withheld, arrivals.unseen)
    others = joined(_trainable(surveys, not_seen) if config.retraining.from_scratch else ())
    replayed = sum(map(len, _trainable(surveys, not_seen)))
    is_taken = np.ones(len(arrivals.queue.hashes), bool)
    return _selection(config, arrivals, _withholding(train, withheld), is_taken, replayed, others)


def _shares(train: Split, takes_part: list[bool]) -> list[float]:
    weights = [source.weight * each for source, each in zip(train.sources, takes_part, strict=True)]
    return [weight / (sum(weights) or 1) for weight in weights]


def _within_reach(weights: list[float], parts: list[list[Shard]]) -> list[float]:
    """Under `steps`, a source that brought one document would otherwise repeat it for its whole share."""
    sizes = [sum(shard.data_bytes for shard in shards) for shards in parts]
    held = [min(weight, _MOST_OVERWEIGHT * size / sum(sizes)) for weight, size in zip(weights, sizes, strict=True)]
    return [weight / sum(held) for weight in held]


def _within_steps(arrivals: Arrivals, most_batches: float) -> NDArray[np.bool_]:
    """For each document of the queue, whether there is room for it. The sources of a mixture take turns by weight."""
    queue, sources = arrivals.queue, arrivals.manifest.train.sources
    if queue.batches.sum() <= most_batches:
        return np.ones(len(queue.hashes), bool)
    # One that is longer than the whole night would keep all others out, and never be finished.
    fits = queue.batches <= most_batches
    if not fits.any():
        return np.isin(queue.hashes, queue.hashes[:1])
    source_of = {shard: number for number, source in enumerate(sources) for shard in source.shards}
    numbers, turns = np.array([source_of[each.shard] for each in arrivals.shards])[queue.shards], np.zeros(len(fits))
    for number, source in enumerate(sources):
        turns[numbers == number] = np.cumsum((queue.batches * fits)[numbers == number]) / source.weight
    order = np.flatnonzero(fits)[np.argsort(turns[fits], kind="stable")]
    taken = order[np.cumsum(queue.batches[order]) <= most_batches]
    return np.isin(queue.hashes, queue.hashes[taken])  # a copy takes documents by their hash


def new_with_replay(config: RunConfig, arrivals: Arrivals, workers: Workers) -> Selection:
    """In a mixture, the weights hold among the sources that have new documents, and again among those replayed."""
    train, queue, readings = arrivals.manifest.train, arrivals.queue, _readings(arrivals.manifest.train)
    seen = set(arrivals.seen.shards)
    fraction = config.retraining.replay_fraction if seen else 0
    is_taken = _within_steps(arrivals, (config.training.steps or math.inf) * _SHARE_OF_THE_STEPS * (1 - fraction))
    left, choices = np.unique(queue.hashes[~is_taken]), []
    for each in arrivals.shards:
        if len(hashes := each.new[~are_among(each.new, left)]):
            choices.append(Choice(each.shard, readings[each.shard], hashes, True))
    copies = _copied(config, arrivals, choices, workers)
    new = [[copies[shard] for shard in source.shards if shard in copies] for source in train.sources]
    old = [source.replace(shards=tuple(filter(seen.__contains__, source.shards))) for source in train.sources]

    rows = (each.to_train[~are_among(each.to_train["hash"], left)] for each in arrivals.shards)
    size = sum(int(each["length"].sum(dtype=np.int64)) for each in rows)
    seed = int(fingerprint(config.pipeline.data_shuffle_seed, arrivals.champion.lineage.data_fingerprint)[:15], 16)
    replay: list[list[Shard]] = []
    for source, share in zip(old, _shares(train, [bool(each.shards) for each in old]), strict=True):
        wanted = round(size * fraction / (1 - fraction) * share)
        copy = wanted and copy_replay(
            source, train, wanted, arrivals.unseen, arrivals.gates, config.run_folder.data, seed
        )
        replay.append([copy] if copy and copy.records else [])

    parts = [first + second for first, second in zip(new, replay, strict=True)]
    shares = zip(*(_shares(train, [*map(bool, each)]) for each in (new, replay)), strict=True)
    night = _of_copies(
        train, parts, _within_reach([(1 - fraction) * one + fraction * other for one, other in shares], parts)
    )
    replayed = [*itertools.chain(*replay)]
    documents = sum(shard.records or 0 for shard in replayed)
    selection = _selection(config, arrivals, _withholding(night, arrivals.gate_copies), is_taken, documents, joined([]))
    replayed_size = sum(shard.lengths.total for shard in replayed if shard.lengths)
    batches = float(queue.batches[is_taken].sum()) * (1 + replayed_size / size)
    return selection.replace(trained_on="new", batches=batches)
