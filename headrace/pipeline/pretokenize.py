"""Tokenizes a split once, shard by shard, into TFRecord shards of ids that the same pipeline reads."""

import functools
from typing import NamedTuple

from headrace import storage
from headrace.cache import Cache, CacheEntry
from headrace.datasets.manifest import Manifest, Shard, Source
from headrace.datasets.shard_mapper import ShardJob, ShardMapper, shard_jobs
from headrace.datasets.shard_reading import OpenShard, Reading, describe_damage
from headrace.errors import DataError
from headrace.formats.examples import serialize_ids
from headrace.formats.frames import frame
from headrace.formats.hashing import without
from headrace.formats.interface import Layout
from headrace.limits import MAX_RECORD_BYTES
from headrace.parallel import FanOut
from headrace.pipeline.pair_rows import ids_of_strings
from headrace.pipeline.tally import Tally
from headrace.schema import Stored, fingerprint
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport

_BYTES_A_SECOND = 16e6  # on threads, which the tokenizers can use


class _TokenShard(Stored):
    shard: Shard
    tokens: int
    skipped_records: int
    skipped_bytes: int
    withheld_documents: int


class Pretokenized(NamedTuple):
    manifest: Manifest  # its training split holds ids without BOS and EOS, which the pipeline adds
    tally: Tally  # of the tokens, and of what was left out
    shards_written: int


def _cached(job: ShardJob) -> _TokenShard | None:
    done = job.entry.load(_TokenShard)
    return done if done and done.shard.file == storage.stat(done.shard.file.path) else None


def _tokenize_shard(job: ShardJob, tokenizer_path: str, skip_damage: bool, withheld: frozenset[int]) -> _TokenShard:
    names = job.reading.columns.names
    tokenizer = load_tokenizer(tokenizer_path)
    path = job.entry.unused_path("tokens", "tfrecord")
    tally = Tally()
    with storage.writing(path) as scratch, open(scratch, "wb") as out:
        for documents in OpenShard(job.shard, job.reading).read_all():
            if documents.damage and not skip_damage:
                raise DataError(describe_damage(documents.damage[0], job.shard, job.reading.format))
            documents = without(documents, withheld)
            texts = documents.columns
            are_pairs = job.reading.kind == "pairs"
            columns = ids_of_strings(tokenizer, texts) if are_pairs else [tokenizer.encode_batch(texts[0])]
            tokens = 0
            for record in zip(*columns, strict=True):
                payload = serialize_ids(dict(zip(names, record, strict=True)))
                if len(payload) > MAX_RECORD_BYTES:
                    raise DataError(
                        f"{job.shard.file.path}: a document's tokens take {len(payload):,} bytes, over the limit of "
                        f"{MAX_RECORD_BYTES:,} for a record. Set pretokenize=false."
                    )
                out.write(frame(payload))
                tokens += sum(map(len, record))
            tally = tally.plus(Tally(tokens=tokens, documents=len(documents))).plus(Tally.left_out_of(documents))
    file = storage.stat(path)
    assert file is not None
    shard = Shard(file=file, records=tally.documents, layout=Layout(file=file, extent=file.size, data_bytes=file.size))
    done = _TokenShard(shard=shard, **tally._asdict())
    job.entry.save(done)
    return done


def pretokenize(
    manifest: Manifest, report: TokenizerReport, cache: Cache, workers: int | None = None, fan_out: FanOut | None = None
) -> Pretokenized:
    """Takes a validated manifest. Evaluation stays text, which exact bits per byte need."""
    split, skip = manifest.train, manifest.max_bad_fraction is not None
    withheld, withheld_key = frozenset(split.withheld), fingerprint(split.withheld)

    marks = [*load_tokenizer(report.path).cache_marks, *filter(None, [split.holdout_fraction])]
    marks += ["with their prompts"] if split.kind == "pairs" else []

    def entry(shard: Shard, reading: Reading) -> CacheEntry:
        content: object = shard.digest or shard.version  # identical shards share their tokens
        content = [content, *reading.privacy_marks] if reading.privacy_marks else content
        return cache.entry(
            "tokens", 1, reading.format, content, reading.columns, report.fingerprint, skip, withheld_key, *marks
        )

    tokenize = functools.partial(_tokenize_shard, tokenizer_path=report.path, skip_damage=skip, withheld=withheld)
    mapper = ShardMapper(_cached, tokenize, _BYTES_A_SECOND, releases_gil=True)
    results, written = mapper.map(shard_jobs(split, entry), fan_out or FanOut(), workers)
    tally = functools.reduce(Tally.plus, (Tally(**each.model_dump(include={*Tally._fields})) for each in results))
    tally.require_tolerable(manifest.max_bad_fraction, split.data_bytes)
    in_order = iter(results)
    sources = tuple(
        Source(format="tfrecord", weight=source.weight, shards=tuple(next(in_order).shard for _ in source.shards))
        for source in split.sources
    )
    columns = split.columns._replace(token_ids=True)
    tokens = split.replace(
        sources=sources, columns=columns, tokenized_by=report.fingerprint, withheld=(), holdout_fraction=0.0
    )
    return Pretokenized(manifest.replace(train=tokens), tally, written)
