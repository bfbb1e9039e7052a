"""Makes a night's training data: all of the data where it lies, or a copy of what is new with some replay."""

import itertools

import numpy as np

from configs.run_config import RunConfig
from headrace.curation.workers import Workers
from headrace.datasets.manifest import Shard, Source, Split
from headrace.datasets.shard_reading import Reading
from headrace.growth import fingerprint
from headrace.retraining.copying import Choice, copy_choices, copy_replay
from headrace.retraining.gate_copies import GateSets
from headrace.retraining.hash_files import HashFiles, are_among, joined
from headrace.retraining.survey import Survey, content_ids
from tasks.retraining.arrivals import Arrivals
from tasks.retraining.plan import Selection

_MOST_OVERWEIGHT = 4


def _withheld(surveys: list[Survey]) -> tuple[int, ...]:
    return tuple(sorted({each for survey in surveys for each in survey.gate_copies}))


def _trainable(surveys: list[Survey]) -> int:
    return sum(each.documents - len(each.gate_copies) for each in surveys)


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


def first_night(config: RunConfig, train: Split, surveys: list[Survey], data_fingerprint: str) -> Selection:
    HashFiles(config.registry.hashes).write(config.output.run_name, (each.rows()["hash"] for each in surveys))
    return Selection(
        trained_on="all",
        train=train.replace(withheld=_withheld(surveys)),
        new_documents=_trainable(surveys),
        replayed_documents=0,
        data_fingerprint=data_fingerprint,
        seen_shards=tuple(content_ids(train)),
    )


def _selection(arrivals: Arrivals, train: Split, replayed: int, only_new: bool) -> Selection:
    data, (blamed, spared) = arrivals.manifest.content_fingerprint, arrivals.blamed_and_spared()
    if any(len(each.quarantined) for each in arrivals.shards):  # after a release, the same shards are other data
        data = fingerprint(data, "less the quarantine")
    return Selection(
        trained_on="new" if only_new else "all",
        train=train,
        new_documents=arrivals.documents,
        replayed_documents=replayed,
        data_fingerprint=data,
        to_blame=blamed,
        spared=spared,
        seen_shards=arrivals.seen_shards(),
    )


def all_of_it(config: RunConfig, arrivals: Arrivals, workers: Workers) -> Selection:
    train, held = arrivals.manifest.train, np.unique(joined(each.quarantined for each in arrivals.shards))
    surveys, hashes = arrivals.survey(train), arrivals.hashes()
    documents = _trainable(surveys)
    if len(held):  # they lie among other documents, and a reader takes whole shards
        choices = [Choice(shard, reading, held, False) for shard, reading in _readings(train).items()]
        copies = _copied(config, arrivals, choices, workers)
        parts = [[copies[shard] for shard in source.shards if shard in copies] for source in train.sources]
        train = _of_copies(train, parts, [source.weight for source in train.sources])
        documents = (train.records or 0) - sum(len(each.gate_copies) for each in surveys)
    if config.retraining.from_scratch:  # its line starts anew
        every = (each.rows()["hash"] for each in surveys)
        hashes = itertools.chain(hashes, (part[~are_among(part, arrivals.unseen)] for part in every))
    arrivals.line.files.write(config.output.run_name, hashes)
    replayed = max(documents - arrivals.documents, 0)
    return _selection(arrivals, train.replace(withheld=_withheld(surveys)), replayed, only_new=False)


def _shares(train: Split, takes_part: list[bool]) -> list[float]:
    weights = [source.weight * each for source, each in zip(train.sources, takes_part, strict=True)]
    return [weight / (sum(weights) or 1) for weight in weights]


def _within_reach(weights: list[float], parts: list[list[Shard]]) -> list[float]:
    """Under `steps`, a source that brought one document would otherwise repeat it for its whole share."""
    sizes = [sum(shard.data_bytes for shard in shards) for shards in parts]
    held = [min(weight, _MOST_OVERWEIGHT * size / sum(sizes)) for weight, size in zip(weights, sizes, strict=True)]
    return [weight / sum(held) for weight in held]


def new_with_replay(config: RunConfig, arrivals: Arrivals, gates: GateSets, workers: Workers) -> Selection:
    """In a mixture, the weights hold among the sources that have new documents, and again among those replayed."""
    train, fraction = arrivals.manifest.train, config.retraining.replay_fraction
    readings, seen = _readings(train), set(arrivals.seen.shards)
    with_new = [each for each in arrivals.shards if len(each.rows)]
    copies = _copied(
        config, arrivals, [Choice(each.shard, readings[each.shard], each.new, True) for each in with_new], workers
    )
    new = [[copies[shard] for shard in source.shards if shard in copies] for source in train.sources]
    old = [source.replace(shards=tuple(filter(seen.__contains__, source.shards))) for source in train.sources]

    size = sum(int(each.to_train["length"].sum(dtype=np.int64)) for each in with_new) * fraction / (1 - fraction)
    seed = int(fingerprint(config.pipeline.data_shuffle_seed, arrivals.champion.lineage.data_fingerprint)[:15], 16)
    replay: list[list[Shard]] = []
    for source, share in zip(old, _shares(train, [bool(each.shards) for each in old]), strict=True):
        wanted = round(size * share)
        copy = wanted and copy_replay(source, train, wanted, arrivals.unseen, gates, config.run_folder.data, seed)
        replay.append([copy] if copy and copy.records else [])

    parts = [first + second for first, second in zip(new, replay, strict=True)]
    shares = zip(*(_shares(train, [*map(bool, each)]) for each in (new, replay)), strict=True)
    night = _of_copies(
        train, parts, _within_reach([(1 - fraction) * one + fraction * other for one, other in shares], parts)
    )
    arrivals.line.files.write(config.output.run_name, arrivals.hashes())
    replayed = sum(shard.records or 0 for shard in itertools.chain(*replay))
    return _selection(arrivals, night.replace(withheld=_withheld([each.survey for each in with_new])), replayed, True)
