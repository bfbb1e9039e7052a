"""Shards of C4-like documents: C4's five features, and its spread of lengths."""

import functools
import itertools
import json
import pathlib
import random
import shutil
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

import headrace
from headrace.formats.examples import serialize
from headrace.formats.frames import frame


class Corpus:
    def __init__(self, folder: pathlib.Path, documents: str | None) -> None:
        self.folder, self._pattern, self.has_own_documents = folder, documents, bool(documents)

    @functools.cached_property
    def texts(self) -> list[str]:
        if self._pattern:
            return [
                example["text"][0].decode()
                for example in itertools.islice(headrace.read_examples(self._pattern), 20_000)
            ]
        shards = headrace.discover(
            headrace.DataOptions(dataset_path="builtin:python"), cache_dir=str(self.folder)
        ).train.shards
        words = b" ".join(
            each["text"][0] for shard in shards for each in headrace.read_examples(shard.file.path)
        ).split()
        text, rng = b" ".join(words).decode(), random.Random(0)
        spans = ((rng.randrange(len(text)), int(rng.lognormvariate(7.05, 1.05))) for _ in range(1000))
        return [text[start : start + length] for start, length in spans]

    def _records(self, seed: int) -> Iterator[bytes]:
        rng = random.Random(seed)
        while True:
            name = f"{rng.getrandbits(40):x}"
            text = f"{name} {rng.choice(self.texts)}".encode()
            page = {"url": f"https://example.com/{name}".encode(), "timestamp": b"2019-04-25T12:57:54Z"}
            yield frame(
                serialize({"text": text, "content-length": b"%d" % len(text), "content-type": b"text/plain"} | page)
            )

    def shards(self, count: int, megabytes: float) -> str:
        """A pattern for `count` different shards."""
        folder = self.folder / f"{count}x{megabytes}"
        if not (folder / "_SUCCESS").exists():
            folder.mkdir(parents=True, exist_ok=True)
            for at in range(count):
                with open(folder / f"c4-train.tfrecord-{at:05d}-of-{count:05d}", "wb") as out:
                    records = self._records(at)
                    while out.tell() < megabytes * 2**20:
                        out.write(next(records))
            (folder / "_SUCCESS").touch()
        return f"{folder}/c4-train.*"

    def linked(self, count: int) -> str:
        """A pattern for any number of 128 MiB shards, as links to eight real ones."""
        real = sorted(pathlib.Path(self.shards(8, 128)).parent.glob("c4-*"))
        folder = self.folder / f"linked-{count}"
        if not folder.exists():
            folder.mkdir()
            for at in range(count):
                (folder / f"c4-train.tfrecord-{at:05d}-of-{count:05d}").symlink_to(real[at % len(real)])
        return f"{folder}/c4-train.*"

    def as_json_lines(self, pattern: str) -> str:
        """The same records as `.jsonl.zst`, a file for each shard."""
        source = pathlib.Path(pattern)
        (folder := self.folder / f"{source.parent.name}-jsonl").mkdir(exist_ok=True)
        for at, shard in enumerate(sorted(source.parent.glob(source.name))):
            rows = ({name: value[0].decode() for name, value in each.items()} for each in headrace.read_examples(shard))
            content = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
            (folder / f"{at}.jsonl.zst").write_bytes(zstandard.compress(content))
        return str(folder)

    def like_fineweb(self, count: int) -> str:
        """Links to one Parquet shard of 3,000 documents, with FineWeb-Edu's columns and groups of 1,000 rows."""
        if not (real := self.folder / "fineweb.parquet").exists():
            rng = random.Random(0)
            texts = [" ".join(rng.choices(self.texts, k=rng.randint(1, 4))) for _ in range(3000)]
            names = {name: [f"{name}/{rng.getrandbits(200):x}" for _ in texts] for name in ("id", "url", "file_path")}
            scores = {name: [rng.random() for _ in texts] for name in ("language_score", "score")}
            counts = {name: [rng.randrange(5000) for _ in texts] for name in ("token_count", "int_score")}
            same = {"dump": ["CC-MAIN-2024-10"] * len(texts), "language": ["en"] * len(texts)}
            pq.write_table(pa.table({"text": texts, **names, **scores, **counts, **same}), real, row_group_size=1000)
        if not (folder := self.folder / f"fineweb-{count}").exists():
            folder.mkdir()
            for at in range(count):
                (folder / f"{at:05d}.parquet").symlink_to(real)
        return str(folder)

    def with_long_document(self, size: int, other_megabytes: int, file_format: str) -> str:
        """One document whose record has about `size` bytes, amid ordinary ones."""
        if not (path := self.folder / f"long-{size}-{other_megabytes}.{file_format}").exists():
            rng, mean = random.Random(0), len(" ".join(self.texts).encode()) / len(self.texts)
            texts = rng.choices(self.texts, k=int((other_megabytes << 20) / mean))
            long = " ".join(rng.choices(self.texts, k=int(1.1 * size / mean))).encode()
            escaped = file_format == "jsonl" and sum(map(long[:size].count, (b"\n", b'"', b"\\")))
            texts.insert(len(texts) // 2, long[: size - escaped].decode(errors="ignore"))
            if file_format == "parquet":
                pq.write_table(pa.table({"text": texts}), path)
            elif file_format == "jsonl":
                path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts))
            else:
                path.write_bytes(b"".join(frame(serialize({"text": text.encode()})) for text in texts))
        return str(path)

    def tokenizer(self, algorithm: str, vocab_size: int = 8192) -> str:
        manifest = headrace.discover(headrace.DataOptions(grain_train_files=self.shards(8, 0.25)))
        options = headrace.TokenizerOptions(vocab_size=vocab_size, tokenizer_algorithm=algorithm)
        return headrace.train_tokenizer(manifest, options, cache_dir=str(self.folder / "tokenizers")).path

    def empty_folder(self, name: str) -> str:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return str(self.folder / name)
