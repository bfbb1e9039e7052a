"""Text and shards for tests. Shards are written by TensorFlow, array-record, pyarrow and json, never by Headrace."""

import bz2
import functools
import gzip
import json
import lzma
import pathlib
import random
import struct
from pydoc_data.topics import topics

import numpy as np

SUFFIXES = {"tfrecord": "tfrecord", "arrayrecord": "array_record", "parquet": "parquet"}
FORMATS = tuple(SUFFIXES)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 2147483648\n"


def _zstd(content):
    import pyarrow as pa

    return pa.compress(content, "zstd", asbytes=True)


COMPRESSIONS = {".gz": gzip.compress, ".zst": _zstd, ".bz2": bz2.compress, ".xz": lzma.compress}


@functools.cache
def _words():
    return " ".join(topics.values()).split()


def documents(count, seed=0, mean_words=60):
    """Distinct passages of real text, of very uneven lengths."""
    rng, words = random.Random(seed), _words()
    starts = [rng.randrange(len(words) // 2) for _ in range(count)]
    lengths = [int(rng.expovariate(1 / mean_words)) + 1 for _ in range(count)]
    return [f"{seed}.{at} " + " ".join(words[s : s + n]) for at, (s, n) in enumerate(zip(starts, lengths))]


def example(record):
    import tensorflow as tf

    def feature(value):
        if isinstance(value, str | bytes):
            return tf.train.Feature(bytes_list={"value": [value.encode() if isinstance(value, str) else value]})
        return tf.train.Feature(int64_list={"value": value})

    record = record if isinstance(record, dict) else {"text": record}
    return tf.train.Example(features={"feature": {name: feature(v) for name, v in record.items()}}).SerializeToString()


def write_payloads(path, payloads, compression=""):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for payload in payloads:
            writer.write(payload)
    return path


def write_shard(path, records, file_format="tfrecord", compression="", row_group_size=16):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    if file_format == "tfrecord":
        write_payloads(path, map(example, records), compression)
    elif file_format == "jsonl":
        content = "".join(f"{json.dumps(each if isinstance(each, dict) else {'text': each})}\n" for each in records)
        pathlib.Path(path).write_bytes(COMPRESSIONS.get(pathlib.Path(path).suffix, bytes)(content.encode()))
    elif file_format == "arrayrecord":
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter(str(path), "group_size:1")
        for record in records:
            writer.write(example(record))
        writer.close()
    else:
        import pyarrow as pa
        import pyarrow.parquet as pq

        rows = [record if isinstance(record, dict) else {"text": record} for record in records]
        table = pa.Table.from_pylist(rows) if rows else pa.table({"text": pa.array([], pa.string())})
        pq.write_table(table, path, row_group_size=row_group_size, write_page_checksum=True)
    return path


def write_dataset(folder, splits, shards=4, file_format="tfrecord", name="corpus", compression="", metadata=True):
    """A TFDS version folder. Returns each split's shard paths."""
    folder, paths, infos = pathlib.Path(folder), {}, []
    for split, records in splits.items():
        edges = np.linspace(0, len(records), shards + 1).astype(int)
        paths[split] = [
            write_shard(
                folder / f"{name}-{split}.{SUFFIXES[file_format]}-{at:05d}-of-{shards:05d}",
                records[edges[at] : edges[at + 1]],
                file_format,
                compression,
            )
            for at in range(shards)
        ]
        infos.append({"name": split, "shardLengths": [str(count) for count in np.diff(edges)]})
    if metadata:
        info = {"name": name, "version": "1.0.0", "fileFormat": SUFFIXES[file_format], "splits": infos}
        (folder / "dataset_info.json").write_text(json.dumps(info))
    return paths


def record_offsets(path):
    content, offsets = pathlib.Path(path).read_bytes(), [0]
    while offsets[-1] < len(content):
        offsets.append(offsets[-1] + 16 + struct.unpack_from("<Q", content, offsets[-1])[0])
    return offsets


def flip(path, offset, mask=0x40):
    content = bytearray(pathlib.Path(path).read_bytes())
    content[offset] ^= mask
    pathlib.Path(path).write_bytes(content)


def texts_of(split, cache_dir, skip_damage=False):
    """What Headrace reads, a block at a time."""
    from headrace.cache import Cache
    from headrace.datasets.blocks import block_sources, laid_out

    sources = block_sources(laid_out(split, Cache(cache_dir)), skip_damage)
    return [text.decode() for source in sources for at in range(len(source)) for text in source[at].columns[0]]


def noise(count, seed=0):
    """Documents of random CJK characters, which no model that learned the others can predict."""
    rng = random.Random(seed)
    return ["".join(chr(rng.randrange(0x4E00, 0x9FFF)) for _ in range(20)) for _ in range(count)]
