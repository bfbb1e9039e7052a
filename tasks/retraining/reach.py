"""Which documents a run's steps reached, from the place in the data that its checkpoint holds."""

import collections
from collections.abc import Iterable, Iterator

import numpy as np

from configs.loader import build
from headrace.datasets.manifest import Manifest, Split
from headrace.datasets.shard_reading import OpenShard, Reading
from headrace.formats.hashing import document_hashes, without
from headrace.formats.interface import Documents
from headrace.meter import metered
from headrace.retraining.hash_files import Hashes, joined
from headrace.stores.run_folder import RunFolder
from headrace.tokenizers.loading import load_tokenizer
from tpu_jobs.records.history import outcomes
from tpu_jobs.records.plan import Plan
from tpu_jobs.records.progress import Progress
from tpu_jobs.records.run_record import RunRecord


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
