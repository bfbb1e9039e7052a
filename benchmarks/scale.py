"""What stays the same when the data grows. Large datasets are links to a few real shards."""

import itertools
import json
import urllib.parse
from collections.abc import Callable, Iterator

import headrace
from benchmarks.data import Corpus
from benchmarks.measuring import Figure, Measures, measure, peak_megabytes, timed
from benchmarks.pipeline import LENGTH, ROWS, builder_for
from headrace import storage
from tests.support.bucket import PAGE_SIZE, Emulator

_HOSTS, _POD_ROWS, _POD_SHARDS = 64, 1024, 5588  # 750 GB in shards of 128 MiB
_FOLDER = "tfds/c4/en/3.1.0/"


def first_batches(pattern: str, tokenizer: str, cache_dir: str, steps: int = 1, start: int = 0) -> Measures:
    manifest, checking, measures = headrace.discover(headrace.DataOptions(grain_train_files=pattern)), {}, {}
    with timed(checking):
        manifest = headrace.validate(
            manifest, headrace.CheckOptions(validation="quick"), cache_dir=cache_dir
        ).require_ok()
    builder = (
        builder_for(manifest, tokenizer).with_repeat().with_batching(ROWS, LENGTH, lanes=None if steps == 1 else 24)
    )
    with timed(measures):
        batches = iter(builder.build())
        if start:  # cursors as they would stand then, at about 200 rows a window
            lanes = {str(lane): [[*divmod(start, 200), start * LENGTH]] for lane in range(ROWS)}
            batches.set_state(batches.get_state() | {"step": start, "lanes": lanes})
        assert sum(1 for _ in itertools.islice(batches, steps)) == steps
    batches.close()
    return measures | {"checking": checking["wall"]}


def one_host_of_a_pod(pattern: str, tokenizer: str, steps: int) -> Measures:
    """The real pipeline, with each ranged read and each first touch of a shard counted as a request."""
    sizes, opened, range_reader = [], [], storage.range_reader

    def counting(file: storage.File) -> storage.ReadRange:
        opened.append(file)
        read = range_reader(file)
        return lambda offset, size: sizes.append(size) or read(offset, size)

    manifest = headrace.discover(headrace.DataOptions(grain_train_files=pattern))
    builder = (
        builder_for(manifest, tokenizer, host_index=17, host_count=_HOSTS)
        .with_repeat()
        .with_batching(_POD_ROWS, LENGTH)
    )
    dataset, measures = builder.build_steps(), {"idle_mb": peak_megabytes()}
    storage.range_reader = counting
    with timed(measures):
        tallies = [step.tally for step in itertools.islice(dataset, steps)]
    text = sum(tally.text_bytes for tally in tallies)
    return measures | {"reads": len(sizes), "opened": len(opened), "bytes": sum(sizes), "text": text}


def discover_in_bucket() -> Measures:
    return {
        "shards": len(
            headrace.discover(headrace.DataOptions(dataset_path="gs://bucket/tfds", dataset_name="c4/en")).train.shards
        )
    }


def _with_many_shards(method: str, path: str, byte_range: str | None) -> Callable[[bytes], bytes] | None:
    """Adds them to the folder's listing: the emulator takes too long to store so many."""
    query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(path).query))
    start = int(query.get("pageToken", 0))

    def paged(content: bytes) -> bytes:
        names = (f"{_FOLDER}c4-train.tfrecord-{at:05d}-of-10000" for at in range(start, start + PAGE_SIZE))
        items = json.loads(content)["items"] + [{"name": name, "size": "1", "crc32c": ""} for name in names]
        following = start + PAGE_SIZE
        return json.dumps({"items": items, "nextPageToken": str(following) if following < 10_000 else None}).encode()

    return paged if query.get("prefix") == _FOLDER else None


def _discovery_requests(corpus: Corpus) -> int:
    emulator = Emulator(corpus.folder)
    try:
        info = b'{"name": "c4", "splits": [{"name": "train", "numShards": "10000"}]}'
        emulator.put(f"gs://bucket/{_FOLDER}dataset_info.json", info)
        emulator.fault = _with_many_shards
        assert measure(discover_in_bucket, environment=emulator.environment)["shards"] == 10_000
        return len(emulator.requests)
    finally:
        emulator.stop()


def run(corpus: Corpus) -> Iterator[Figure]:
    tokenizer, cache = corpus.tokenizer("unigram"), corpus.empty_folder("cache")
    few, many = (measure(first_batches, corpus.linked(count), tokenizer, cache) for count in (10, 10_000))
    yield Figure(
        "First batch from 10,000 shards over that from 10", many["wall"] / few["wall"], detail=f"{many['wall']:.1f} s"
    )
    yield Figure("Quick validation of 10,000 shards, first time, seconds", many["checking"])
    early, late = (measure(first_batches, corpus.linked(10), tokenizer, cache, 1, start) for start in (10, 1_000_000))
    yield Figure(
        "Restoring at step 1,000,000 over step 10", late["wall"] / early["wall"], detail=f"{late['wall']:.1f} s"
    )
    small, large = (measure(first_batches, corpus.linked(count), tokenizer, cache, 250) for count in (8, 80))
    yield Figure(
        "Peak memory at 10 GiB over 1 GiB", large["peak_mb"] / small["peak_mb"], detail=f"{large['peak_mb']:.0f} MB"
    )

    steps = 500
    host = measure(one_host_of_a_pod, corpus.linked(_POD_SHARDS), tokenizer, steps)
    yield Figure("64 hosts, 750 GB, 1,024 x 2,048: reads a step, all hosts", _HOSTS * host["reads"] / steps)
    yield Figure("  look-ups a step, until each host has met each shard", _HOSTS * host["opened"] / steps)
    yield Figure("  bytes fetched for a byte of text", host["bytes"] / host["text"])
    yield Figure("  peak MB of a host", host["peak_mb"], detail=f"{host['idle_mb']:.0f} before the first batch")
    yield Figure("Requests to discover 10,000 shards, at 1,000 a page", _discovery_requests(corpus))
