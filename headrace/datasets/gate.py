"""A gate set: held-out records, copied into the registry, on which every candidate for promotion is scored."""

from collections.abc import Callable, Iterator
from typing import Annotated

import xxhash

from headrace import storage
from headrace.datasets.blocks import block_sources
from headrace.datasets.manifest import EVAL, DataKind, Manifest, Shard, Source, Split
from headrace.errors import DataError
from headrace.formats.conversations import spoken
from headrace.formats.examples import serialize
from headrace.formats.frames import frame
from headrace.formats.hashing import document_hashes
from headrace.formats.interface import Columns, Documents, Layout
from headrace.permutation import shuffled_order
from headrace.schema import Added, Frozen

Choose = Callable[[Documents], Documents]

_MOST_BYTES = 16 << 20
_TEXT = Columns(("text",), token_ids=False)
_UNITS: dict[DataKind, str] = {"text": "byte", "conversations": "byte", "ids": "token", "pairs": "pair"}


def _parts(gate: Split) -> list[Documents]:
    (source,) = block_sources(gate, skip_damage=False)
    return source.read(range(len(source)))


def _records(parts: Iterator[Documents] | list[Documents], token_ids: bool) -> Iterator[tuple[int, tuple[bytes, ...]]]:
    for part in parts:
        yield from zip(document_hashes(part, token_ids).tolist(), zip(*part.columns, strict=True), strict=True)


def _drawn(split: Split, count: int, skip_damage: bool, pinned: list[Documents]) -> Documents:
    """Distinct whole records from blocks all over the split, as many as there is room for beside `pinned`."""
    blocks = [(source, at) for source in block_sources(split, skip_damage) for at in range(len(source))]
    sizes = {hash: sum(map(len, record)) for hash, record in _records(pinned, split.columns.token_ids)}
    size, drawn = sum(sizes.values()), Documents.none_of(split.columns)
    in_order = (blocks[each] for each in shuffled_order(len(blocks), 0).tolist())
    for hash, record in _records((source[at] for source, at in in_order), split.columns.token_ids):
        if len(sizes) >= count or size >= _MOST_BYTES:
            break
        if hash not in sizes and any(map(len, record)):
            sizes[hash] = sum(map(len, record))
            size += sizes[hash]
            drawn.add(0, record)
    return drawn


class Gate(Frozen):
    digest: str
    documents: int
    grown_from: Annotated[str, Added("")] = ""
    """The digest of the set whose documents it starts with."""
    kind: Annotated[DataKind, Added("text")] = "text"
    columns: Annotated[Columns, Added(_TEXT)] = _TEXT

    @property
    def unit(self) -> str:
        """Its score is in bits per this."""
        return _UNITS[self.kind]

    def path(self, folder: str) -> str:
        return f"{folder}/gate-{self.digest}.tfrecord"

    def can_grow_by(self, split: Split) -> bool:
        return self.kind == split.kind and (split.is_plain_text or self.columns == split.columns)

    @classmethod
    def write(
        cls, documents: Documents, folder: str, like: Split | None = None, pinned: "Gate | None" = None
    ) -> "Gate":
        """After the records of `pinned`. They are text, or of the kind that `like` holds."""
        kind, columns = (like.kind, like.columns) if like and not like.is_plain_text else ("text", _TEXT)
        content = storage.read(pinned.path(folder)) if pinned else b""
        records = (
            [each.tolist() for each in row] if columns.token_ids else row
            for row in zip(*documents.columns, strict=True)
        )
        content += b"".join(frame(serialize(dict(zip(columns.names, each, strict=True)))) for each in records)
        gate = cls(
            digest=xxhash.xxh3_64_hexdigest(content),
            documents=len(documents) + (pinned.documents if pinned else 0),
            grown_from=pinned.digest if pinned else "",
            kind=kind,
            columns=columns,
        )
        storage.create(gate.path(folder), content)
        return gate

    @classmethod
    def draw(
        cls,
        manifest: Manifest,
        count: int,
        folder: str,
        name: str = EVAL,
        choose: Choose = lambda documents: documents,
        pinned: "Gate | None" = None,
    ) -> "Gate | None":
        """A copy of the evaluation set `name`, after the records of `pinned`. None if that adds nothing."""
        split = manifest.eval_sets.get(name)
        if not split:
            return None
        kept = _parts(pinned.split(folder)) if pinned else []
        drawn = _drawn(split, count, manifest.max_bad_fraction is not None, kept)
        added = choose(drawn) if drawn else drawn
        return cls.write(added, folder, split, pinned) if added else None

    def read(self, folder: str) -> Documents:
        documents = Documents.none_of(self.columns)
        for part in _parts(self.split(folder)):
            documents.extend(part)
        return documents

    def with_only(self, documents: Documents, folder: str) -> "Gate | None":
        """A new set of its kind."""
        return Gate.write(documents, folder, self.split(folder)) if documents else None

    def split(self, folder: str, name: str = EVAL) -> Split:
        file = storage.stat(self.path(folder))
        if not file or xxhash.xxh3_64_hexdigest(storage.read(file.path)) != self.digest:
            raise DataError(
                f"The gate set {self.path(folder)} is {'damaged' if file else 'gone'}, so no score can be compared. "
                "Restore it, or start anew under another model_name."
            )
        layout = Layout(file=file, extent=file.size, data_bytes=file.size)
        shard = Shard(file=file, records=self.documents, layout=layout, digest=self.digest)
        return Split(
            name=f"the gate set {name}",
            sources=(Source(format="tfrecord", shards=(shard,)),),
            columns=self.columns,
            holds_conversations=self.kind == "conversations",
            is_scored_alone=self.kind == "pairs",
        )


def texts_of(gate: Split) -> list[bytes]:
    """What its copies are found by. Ids and pairs have no such text, and only their exact copies are found."""
    if gate.kind not in ("text", "conversations"):
        return []
    return [spoken(text) for part in _parts(gate) for text in part.columns[0]]


def hashes_of(gate: Split) -> list[int]:
    return [hash for hash, _ in _records(_parts(gate), gate.columns.token_ids)]
