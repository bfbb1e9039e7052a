"""A gate set: held-out documents, copied into the registry, on which every candidate for promotion is scored."""

from collections.abc import Callable
from typing import Annotated

import xxhash

from headrace import storage
from headrace.datasets.blocks import block_sources
from headrace.datasets.manifest import EVAL, Manifest, Shard, Source, Split
from headrace.errors import DataError
from headrace.formats.examples import serialize
from headrace.formats.frames import frame
from headrace.formats.interface import Columns, Layout
from headrace.permutation import shuffled_order
from headrace.schema import Added, Frozen

Choose = Callable[[list[bytes]], list[bytes]]

_MOST_BYTES = 16 << 20
_COLUMNS = Columns(("text",), token_ids=False)


def _drawn(split: Split, count: int, skip_damage: bool, pinned: list[bytes]) -> list[bytes]:
    """Distinct whole documents from blocks all over the split, as many as there is room for beside `pinned`."""
    blocks = [(source, at) for source in block_sources(split, skip_damage) for at in range(len(source))]
    texts = dict.fromkeys(pinned)
    size = sum(map(len, pinned))
    in_order = (blocks[each] for each in shuffled_order(len(blocks), 0).tolist())
    for text in (text for source, at in in_order for text in source[at].columns[0]):
        if len(texts) >= count or size >= _MOST_BYTES:
            break
        if text and text not in texts:
            texts[text] = None
            size += len(text)
    return [*texts][len(pinned) :]


class Gate(Frozen):
    digest: str
    documents: int
    grown_from: Annotated[str, Added("")] = ""
    """The digest of the set whose documents it starts with."""

    def path(self, folder: str) -> str:
        return f"{folder}/gate-{self.digest}.tfrecord"

    @classmethod
    def draw(
        cls,
        manifest: Manifest,
        count: int,
        folder: str,
        name: str = EVAL,
        choose: Choose = list,
        pinned: "Gate | None" = None,
    ) -> "Gate | None":
        """A copy of the evaluation set `name`, after the documents of `pinned`. None if that adds nothing, or is not
        one column of text, as bits per byte need."""
        split = manifest.eval_sets.get(name)
        if not split or not split.is_plain_text or not manifest.train.is_plain_text:
            return None
        kept = texts_of(pinned.split(folder)) if pinned else []
        drawn = _drawn(split, count, manifest.max_bad_fraction is not None, kept)
        added = choose(drawn) if drawn else []
        if not added:
            return None
        content = b"".join(frame(serialize({"text": text})) for text in kept + added)
        digest = xxhash.xxh3_64_hexdigest(content)
        gate = cls(digest=digest, documents=len(kept + added), grown_from=pinned.digest if pinned else "")
        storage.create(gate.path(folder), content)
        return gate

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
            name=f"the gate set {name}", sources=(Source(format="tfrecord", shards=(shard,)),), columns=_COLUMNS
        )


def texts_of(gate: Split) -> list[bytes]:
    (source,) = block_sources(gate, skip_damage=False)
    return [text for part in source.read(range(len(source))) for text in part.columns[0]]
