"""The one description of the data. After discovery, nothing lists files again."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from headrace.errors import DataError, listed
from headrace.formats.documents import members_of
from headrace.formats.interface import Columns, FileFormat, Layout, Span, is_labelled
from headrace.privacy.finding import Kind
from headrace.privacy.redaction import versions
from headrace.schema import Added, Frozen, Stored, fingerprint
from headrace.storage import File

EVAL = "eval"  # the name of the evaluation set that the data settings give
GATE = "gate"  # among scores, the name of retraining's gate set

# The version of the rules by which data is found and read. A correction that gives other documents raises it.
RULES = 3

DataKind = Literal["text", "conversations", "pairs", "ids"]


class RawIds(NamedTuple):
    """A column that TFDS stored as the bytes of an array."""

    column: str
    dtype: str
    compressed: bool


class Lengths(NamedTuple):
    """Of a shard's documents, in bytes of text or in ids."""

    total: int
    longest: int
    squares: int  # summed over those that are longer than a block


def privacy_marks(redact: tuple[Kind, ...], ban: str) -> list[object]:
    return [*(versions(redact) if redact else ()), *filter(None, [ban.rpartition("/")[2]])]


class Shard(Frozen):
    """One file of a split, and what is known of it."""

    file: File
    records: int | None = None
    """How many are selected: by the metadata until full validation has counted them."""
    slice: Span | None = None
    layout: Layout | None = None
    ends_digest: str | None = None
    """Of the records at both ends; known after any validation."""
    digest: str | None = None
    """Of all selected records; known after full validation."""
    change_time: Annotated[int | None, Added(None)] = None
    """On disk, in nanoseconds, if it is not the time of the last write. No program can set it back."""
    lengths: Annotated[Lengths | None, Added(None)] = None
    """Known after full validation."""
    origin: Annotated[str, Added("")] = ""
    """If it is a copy, as curation makes them: the path of the shard that its documents come from."""
    bundled_bytes: Annotated[int | None, Added(None)] = None
    """If it is a bundle of documents, whose own file only lists them: their size."""

    @property
    def stored_bytes(self) -> int:
        return self.file.size if self.bundled_bytes is None else self.bundled_bytes

    @property
    def delivered_files(self) -> list[File]:
        """Its own, or the selected ones of a bundle."""
        if self.bundled_bytes is None:
            return [self.file]
        return [each.file for each in members_of(self.file.path)[slice(*self.slice or (None,))]]

    @property
    def version(self) -> tuple[object, ...]:
        """For cache keys: it differs once the selected records may."""
        return (self.file, self.slice, self.change_time) if self.change_time else (self.file, self.slice)

    @property
    def span(self) -> Span:
        assert self.layout is not None
        start, stop = self.slice or (0, self.layout.extent)
        return Span(start, max(start, min(stop, self.layout.extent)))

    @property
    def data_bytes(self) -> int:
        if not self.layout:
            return self.stored_bytes
        start, stop = self.span
        return self.layout.data_bytes * (stop - start) // max(self.layout.extent, 1)


class Source(Frozen):
    """Shards of one format, in order. A split has one source, or one for each part of a mixture."""

    format: FileFormat
    shards: tuple[Shard, ...]
    weight: float = 1.0
    missing: tuple[str, ...] = ()
    """Shards that the metadata or the names promise, but that are not there."""
    raw_ids: Annotated[tuple[RawIds, ...], Added(())] = ()
    part: Annotated[int | None, Added(None)] = None
    """Its place in the mixture, if an earlier part may have been left out."""
    text_column: Annotated[str, Added("")] = ""
    """In a mixture with conversations: this source is plain text, in this column."""
    redact: Annotated[tuple[Kind, ...], Added(())] = ()
    """The kinds of value that its readers replace."""
    ban: Annotated[str, Added("")] = ""
    """The file that names the forgotten documents, which its readers leave out."""

    @property
    def privacy_marks(self) -> list[object]:
        """For cache keys. Empty if its documents are read as they are."""
        return privacy_marks(self.redact, self.ban)

    def copied_to(self, shards: Iterable[Shard]) -> "Source":
        """The same part of a mixture, in Headrace's own files."""
        return self.replace(format="tfrecord", shards=tuple(shards), missing=(), raw_ids=(), redact=(), ban="")


class Split(Frozen):
    """The training data, or one evaluation set."""

    name: str
    sources: tuple[Source, ...]
    columns: Columns
    tokenized_by: str | None = None
    """The tokenizer's fingerprint, if these are Headrace's own token shards, which lack BOS and EOS."""
    withheld: tuple[int, ...] = ()
    """The hashes of documents that readers leave out, since they would give an evaluation or gate set away."""
    rules: Annotated[int, Added(1)] = RULES
    """The version under which its run began. Its records are read by today's rules, whatever this says."""
    holdout_fraction: Annotated[float, Added(0.0)] = 0.0
    """Above 0, readers take only one side of the shards' documents."""
    is_held_out: Annotated[bool, Added(False)] = False
    """Which side."""
    holds_conversations: Annotated[bool, Added(False)] = False
    named_columns: Annotated[tuple[str, ...] | None, Added(None)] = None
    """Of tuning data: those that the settings name, if not `columns`. With none, each is known by its name."""
    shapes: Annotated[tuple[str, ...], Added(())] = ()
    """Of tuning data: what the first records of its sources hold, and in which columns."""
    has_messages: Annotated[bool, Added(False)] = False
    """Whether those records go through a chat template, as ready strings do not."""
    is_scored_alone: Annotated[bool, Added(False)] = False
    """Of pairs in a gate: they are scored without DPO's reference, which differs from night to night."""

    @property
    def kind(self) -> DataKind:
        """What its records are. Pairs may be made of token ids too, and conversations may have text beside them."""
        if self.holds_conversations:
            return "conversations"
        if len(self.columns.names) > 1 and not is_labelled(self.columns):
            return "pairs"
        return "ids" if self.columns.token_ids else "text"

    @property
    def is_plain_text(self) -> bool:
        return self.kind == "text"

    @property
    def has_text(self) -> bool:
        return self.is_plain_text or any(each.text_column for each in self.sources)

    def kind_of(self, source: Source) -> DataKind:
        return "text" if source.text_column else self.kind

    def only_text(self) -> "Split":
        """Its sources of plain text, as a split of that kind. It may have none."""
        if self.is_plain_text:
            return self
        sources = [each for each in self.sources if each.text_column]
        return self.replace(
            sources=tuple(each.replace(text_column="") for each in sources),
            columns=Columns((sources[0].text_column if sources else "text",), token_ids=False),
            holds_conversations=False,
            named_columns=None,
            shapes=(),
            has_messages=False,
        )

    def without_text(self) -> "Split":
        return self.replace(sources=tuple(each for each in self.sources if self.kind_of(each) != "text"))

    @property
    def is_tuning_data(self) -> bool:
        return self.kind in ("conversations", "pairs")

    @property
    def shards(self) -> list[Shard]:
        return [shard for source in self.sources for shard in source.shards]

    @property
    def format(self) -> str:
        return "+".join(dict.fromkeys(source.format for source in self.sources))

    @property
    def records(self) -> int | None:
        counts = [shard.records for shard in self.shards]
        return None if None in counts else sum(count or 0 for count in counts)

    @property
    def data_bytes(self) -> int:
        return sum(shard.data_bytes for shard in self.shards)

    @property
    def missing(self) -> list[str]:
        return [path for source in self.sources for path in source.missing]

    def require_complete(self) -> None:
        if self.missing:
            raise DataError(
                f"Shards are missing from {self.name}: {listed(self.missing, 5)}. "
                "Restore them, or give a pattern that names only the shards you want."
            )

    def with_shards(self, change: Callable[[Source, Shard], Shard]) -> "Split":
        sources = (each.replace(shards=tuple(change(each, shard) for shard in each.shards)) for each in self.sources)
        return self.replace(sources=tuple(sources))

    def with_sources(self, sources: Iterable[Source]) -> "Split":
        """Takes one for each of its own, and drops those that have no shards."""
        parts = (each.replace(part=at) if each.part is None else each for at, each in enumerate(sources))
        return self.replace(sources=tuple(each for each in parts if each.shards or each.missing))

    def only(self, is_kept: Callable[[Shard], bool]) -> "Split":
        if all(map(is_kept, self.shards)):
            return self
        return self.with_sources(each.replace(shards=tuple(filter(is_kept, each.shards))) for each in self.sources)

    def identity(self, of_shard: Callable[[Shard], object]) -> list[object]:
        parts = [(each.format, each.weight, each.missing, [*map(of_shard, each.shards)]) for each in self.sources]
        side = [self.holdout_fraction, self.is_held_out] if self.holdout_fraction else []
        kind = ["conversations"] if self.holds_conversations else []
        named = [] if self.named_columns is None or self.rules < RULES else [self.named_columns]  # those stored none
        texts = [(at, each.text_column) for at, each in enumerate(self.sources) if each.text_column]
        gate = ["without a reference"] if self.is_scored_alone else []
        return [self.columns, parts, self.withheld, *side, *kind, *named, *texts, *gate]

    @property
    def content_fingerprint(self) -> str:
        """Survives a copy or a `touch` once full validation has read the content."""
        is_read = all(shard.digest for shard in self.shards)  # then the digests tell what was replaced or left out
        return fingerprint(
            self.identity(lambda shard: shard.digest or shard.version) + self.privacy_marks * (not is_read)
        )

    @property
    def privacy_marks(self) -> list[object]:
        return [mark for source in self.sources for mark in source.privacy_marks]

    def read_with(self, **changes: object) -> "Split":
        """`changes` are to `redact` and `ban` of every source."""
        return self.replace(sources=tuple(each.replace(**changes) for each in self.sources))

    def describe(self) -> dict[str, Any]:
        sizes = {file.path: file.size for shard in self.shards for file in shard.delivered_files}
        files = [{"path": path, "bytes": size} for path, size in sizes.items()]
        return {"name": self.name, "format": self.format, "records": self.records, "files": files}


class Manifest(Stored):
    """The ordered shards of the training and evaluation data. Made by `discover`, completed by `validate`.

    >>> manifest = headrace.discover(headrace.DataOptions(dataset_path="builtin:python"))
    >>> manifest.train.format, len(manifest.train.shards)
    ('tfrecord', 4)
    """

    train: Split
    eval: Split | None = None
    """The evaluation set that is named `eval`."""
    other_eval_sets: Annotated[tuple[tuple[str, Split], ...], Added(())] = ()
    notes: tuple[str, ...] = ()
    """What discovery passed over, and why."""
    max_bad_fraction: float | None = None
    """Set by validation under `on_bad_data=skip`: readers leave damaged records out, up to this share of bytes."""

    @property
    def eval_sets(self) -> dict[str, Split]:
        return ({EVAL: self.eval} if self.eval else {}) | dict(self.other_eval_sets)

    def splits(self) -> Iterator[tuple[str, Split]]:
        yield "train", self.train
        yield from self.eval_sets.items()

    def with_splits(self, changed: Mapping[str, Split]) -> "Manifest":
        """Replaces splits by name. A new name adds an evaluation set."""
        splits = dict(self.splits()) | dict(changed)
        train = splits.pop("train")
        first = splits.pop(EVAL, None)
        return self.replace(train=train, eval=first, other_eval_sets=tuple(splits.items()))

    def with_rules(self, rules: int) -> "Manifest":
        return self.with_splits({name: split.replace(rules=rules) for name, split in self.splits()})

    def read_with(self, **changes: object) -> "Manifest":
        return self.with_splits({name: split.read_with(**changes) for name, split in self.splits()})

    def with_only(self, names: Iterable[str]) -> "Manifest":
        """Without the other evaluation sets."""
        return self.replace(eval=None, other_eval_sets=()).with_splits({name: self.eval_sets[name] for name in names})

    def _hash(self, of_split: Callable[[Split], object]) -> str:
        return fingerprint([of_split(split) for _, split in self.splits()], *dict(self.other_eval_sets))

    @property
    def content_fingerprint(self) -> str:
        return self._hash(lambda split: split.content_fingerprint)

    @property
    def fingerprint(self) -> str:
        """Changes when any selected file, its stamp or the selection does."""
        return self._hash(lambda split: split.identity(lambda shard: shard.version) + split.privacy_marks)
