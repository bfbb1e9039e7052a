"""Tokenizes a split once, shard by shard, into TFRecord shards of ids that the same pipeline reads."""

from typing import NamedTuple

import numpy as np

from headrace import storage
from headrace.cache import Cache, CacheEntry
from headrace.datasets.manifest import Manifest, Shard, Source
from headrace.datasets.shard_mapper import ShardMapper
from headrace.errors import DataError
from headrace.formats import format_for
from headrace.formats.examples import serialize
from headrace.formats.frames import frame
from headrace.formats.hashing import without
from headrace.formats.interface import Columns, FileFormat, Layout
from headrace.growth import fingerprint
from headrace.parallel import FanOut
from headrace.pipeline.tally import Tally
from headrace.schema import Stored
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport

_BYTES_A_SECOND = 16e6  # on threads, which the tokenizers can use


class _Job(NamedTuple):
    file_format: FileFormat
    shard: Shard
    columns: Columns
    tokenizer_path: str
    skip_damage: bool
    withheld: frozenset[int]
    entry: CacheEntry


class _TokenShard(Stored):
    shard: Shard
    tokens: int
    skipped_records: int
    skipped_bytes: int
    withheld_documents: int


class Pretokenized(Stored):
    manifest: Manifest
    """Its training split holds ids without BOS and EOS, which the pipeline adds."""
    tokens: int
    skipped_records: int
    withheld_documents: int
    shards_written: int


def _cached(job: _Job) -> _TokenShard | None:
    done = job.entry.load(_TokenShard)
    return done if done and done.shard.file == storage.stat(done.shard.file.path) else None


def _tokenize_shard(job: _Job) -> _TokenShard:
    assert job.shard.layout is not None
    tokenizer, path = load_tokenizer(job.tokenizer_path), job.entry.unused_path("tokens", "tfrecord")
    records = tokens = skipped_records = skipped_bytes = withheld = 0
    with storage.writing(path) as scratch, open(scratch, "wb") as out:
        for documents in format_for(job.file_format).open(job.shard.layout).read_all(job.shard.span, job.columns):
            for damage in documents.damage:
                if not job.skip_damage:
                    raise DataError(damage.describe(job.shard.file.path))
                skipped_records += damage.records
                skipped_bytes += damage.size
            documents = without(documents, job.withheld)
            withheld += documents.withheld
            for record in zip(*map(tokenizer.encode_batch, documents.columns), strict=True):
                out.write(frame(serialize(dict(zip(job.columns.names, map(np.ndarray.tolist, record), strict=True)))))
                tokens += sum(map(len, record))
            records += len(documents)
    file = storage.stat(path)
    assert file is not None
    shard = Shard(file=file, records=records, layout=Layout(file=file, extent=file.size, data_bytes=file.size))
    done = _TokenShard(
        shard=shard,
        tokens=tokens,
        skipped_records=skipped_records,
        skipped_bytes=skipped_bytes,
        withheld_documents=withheld,
    )
    job.entry.save(done)
    return done


def pretokenize(
    manifest: Manifest,
    tokenizer: TokenizerReport,
    cache: Cache,
    workers: int | None = None,
    fan_out: FanOut | None = None,
) -> Pretokenized:
    """Takes a validated manifest. Evaluation stays text, which exact bits per byte need."""
    split, skip = manifest.train, manifest.max_bad_fraction is not None
    withheld, withheld_key = frozenset(split.withheld), fingerprint(split.withheld)

    def job(source: Source, shard: Shard) -> _Job:
        content = shard.digest or (shard.file, shard.slice)  # identical shards share their tokens
        key = source.format, content, split.columns, tokenizer.fingerprint, skip, withheld_key
        entry = cache.entry("tokens", 1, *key)
        return _Job(source.format, shard, split.columns, tokenizer.path, skip, withheld, entry)

    jobs = [job(source, shard) for source in split.sources for shard in source.shards]
    mapper = ShardMapper(_cached, _tokenize_shard, _BYTES_A_SECOND, releases_gil=True)
    results, written = mapper.map(jobs, fan_out or FanOut(), workers)
    skipped = Tally(
        skipped_records=sum(each.skipped_records for each in results),
        skipped_bytes=sum(each.skipped_bytes for each in results),
    )
    skipped.require_tolerable(manifest.max_bad_fraction, split.data_bytes)
    in_order = iter(results)
    sources = tuple(
        Source(format="tfrecord", weight=source.weight, shards=tuple(next(in_order).shard for _ in source.shards))
        for source in split.sources
    )
    columns = split.columns._replace(token_ids=True)
    tokens = split.replace(sources=sources, columns=columns, tokenized_by=tokenizer.fingerprint, withheld=())
    return Pretokenized(
        manifest=manifest.replace(train=tokens),
        tokens=sum(each.tokens for each in results),
        skipped_records=skipped.skipped_records,
        withheld_documents=sum(each.withheld_documents for each in results),
        shards_written=written,
    )
