"""The public builder of the Grain pipeline, and the fluent methods that the tf.data builder shares."""

import abc
import copy
import dataclasses
import logging
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import grain

from headrace.cache import Cache
from headrace.datasets.blocks import laid_out
from headrace.datasets.manifest import Manifest, Split
from headrace.datasets.tuning_columns import in_pair_order
from headrace.errors import SettingsError
from headrace.formats.compression import cache_of
from headrace.formats.interface import Documents, is_labelled
from headrace.parallel import usable_cores
from headrace.pipeline.batches import State, Step, StepDataset, WindowSource
from headrace.pipeline.chat_rows import ChatRows
from headrace.pipeline.pair_rows import PairRows
from headrace.pipeline.rows import Batch, RowMaker
from headrace.pipeline.spec import LATEST_ORDER_VERSION, DocumentFunction, PipelineSpec, bos_and_eos
from headrace.pipeline.text_rows import TextRows
from headrace.pipeline.window_source import ManifestWindows
from headrace.tokenizers.loading import read_templates
from headrace.tokenizers.tokenizer import Tokenizer, with_chat

log = logging.getLogger(__name__)


def _require_at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and (not hasattr(value, "__index__") or value < least):
            raise SettingsError(f"{name} must be a whole number of at least {least}, not {value!r}.")


class BaseBuilder(abc.ABC):
    """Each method returns a new builder, and their order does not matter, except among filters and maps."""

    def __init__(self, spec: PipelineSpec, use_dpo: bool) -> None:
        self._spec = spec
        self._row_maker: type[RowMaker] = PairRows if use_dpo else TextRows
        self._templates: dict[str, str] = {}
        self._called: frozenset[str] = frozenset()

    def _with(self, method: str, **changes: Any) -> Self:
        if method in self._called:
            raise SettingsError(f"{method} is called twice on one builder.")
        builder = copy.copy(self)
        builder._spec, builder._called = dataclasses.replace(self._spec, **changes), self._called | {method}
        return builder

    def with_tokenization(self, tokenizer: Tokenizer, *, add_bos: bool = True, add_eos: bool = True) -> Self:
        """Tokenizes the text, and marks each document's start and end once."""
        bos, eos = bos_and_eos(tokenizer, add_bos, add_eos)
        for name, wanted, ids in (("bos", add_bos, bos), ("eos", add_eos, eos)):
            if wanted and not ids:
                log.warning(f"The tokenizer has no {name.upper()} token, so none is added. Set add_{name}=false.")
        return self._with("with_tokenization", tokenizer=tokenizer, bos=bos, eos=eos)

    def with_chat_template(self, template: str | os.PathLike[str] | None = None) -> Self:
        """Reads the column as conversations, and makes only the assistant's turns targets.

        `template` is a template's text, or a path like `chat_template_path`. Without it, the tokenizer's own is used.
        The template decides on BOS and EOS. Conversations are packed whole, and one that is longer than a row is left
        out and counted, unless `with_truncation` keeps its start. Preference pairs stay pairs.
        """
        builder = self._with("with_chat_template")
        if isinstance(template, str) and re.search(r"\{[{%]", template):
            builder._templates = {"template": template, "tool_template": ""}
        elif isinstance(template, str | os.PathLike):
            builder._templates = read_templates(os.fspath(template))
        elif template is not None:
            raise SettingsError("with_chat_template takes a template's text or path; a tokenizer, with_tokenization.")
        builder._row_maker = ChatRows if self._row_maker is TextRows else self._row_maker
        return builder

    def _with_function(self, added: DocumentFunction) -> Self:
        if not callable(added.function):
            raise SettingsError(f"with_{added.kind} takes a function, not {added.function!r:.60}.")
        builder = copy.copy(self)
        builder._spec = dataclasses.replace(self._spec, functions=(*self._spec.functions, added))
        return builder

    def with_filter(self, keep: Callable[[Any], object]) -> Self:
        """Keeps the documents for which `keep` is true, and counts the others in `Step.filtered_documents`.

        A document is a string, an array of ids, a list of messages, or with several columns a dictionary of those.
        The function runs on the pipeline's threads, and must always give the same answer for the same document.
        """
        return self._with_function(DocumentFunction("filter", keep))

    def with_map(self, change: Callable[[Any], Any]) -> Self:
        """Replaces each document by what `change` returns, before it is tokenized. See `with_filter`."""
        return self._with_function(DocumentFunction("map", change))

    def with_truncation(self) -> Self:
        """Keeps only the first row of a long document, and counts the rest. Without it, nothing is lost."""
        return self._with("with_truncation", truncate=True)

    def with_shuffling(self, seed: int = 0, *, order_version: int = LATEST_ORDER_VERSION) -> Self:
        """Shuffles anew in each epoch. Without it, documents keep file order.

        A seed and an `order_version` give the same order in every release. The default is the latest, as in a new
        run, so name the version if a saved state has to outlive an upgrade.
        """
        _require_at_least(0, seed=seed)
        _require_at_least(1, order_version=order_version)
        return self._with("with_shuffling", seed=int(seed), order_version=int(order_version))

    def with_repeat(self, epochs: int | None = None) -> Self:
        """Passes over the data this often, or for ever."""
        _require_at_least(1, epochs=epochs)
        return self._with("with_repeat", epochs=epochs)

    def with_shift(self) -> Self:
        """Makes each target the next token of its document. Without it, targets equal inputs."""
        return self._with("with_shift", shift=True)

    def with_batching(
        self,
        batch_size: int,
        length: int,
        *,
        pack: bool | None = None,
        drop_remainder: bool = False,
        lanes: int | None = None,
    ) -> Self:
        """`batch_size` rows over all hosts, of `length` tokens; packed unless they are preference pairs.

        `drop_remainder` ends before the first batch with an empty row. `lanes` divides `batch_size`,
        and by default follows from it and the data's size.
        """
        _require_at_least(1, batch_size=batch_size, length=length, lanes=lanes)
        pack = not self._row_maker.one_row_a_record if pack is None else pack
        shape = {"batch_size": int(batch_size), "length": int(length), "lanes": lanes}
        return self._with("with_batching", pack=pack, drop_remainder=drop_remainder, **shape)

    def with_prefetch(self, batches: int = 2, *, workers: int | None = None) -> Self:
        """Keeps `batches` ready, and tokenizes ahead on `workers` threads (one a core, up to 16, if unset)."""
        _require_at_least(0, batches=batches, workers=workers)
        workers = min(usable_cores(), 16) if workers is None else workers
        return self._with("with_prefetch", prefetch=batches, workers=workers)

    def _rows(self) -> RowMaker:
        tokenizer = self._spec.tokenizer and with_chat(self._spec.tokenizer, **self._templates)
        return self._row_maker(dataclasses.replace(self._spec, tokenizer=tokenizer))

    @abc.abstractmethod
    def _window_source(self) -> WindowSource: ...

    def build_steps(self, *, endless: bool = False) -> "grain.IterDataset[Step]":
        """Like `build`, but each element has the `batch`, its `tally` of tokens and the `state` after it."""
        return StepDataset(self._window_source(), endless)

    def build(self, *, endless: bool = False) -> "grain.IterDataset[Batch]":
        """A Grain dataset of batches, whose iterator has `get_state` and `set_state`.

        All hosts end at the same step. To know which, a host whose own lanes are exhausted computes the
        others' too. On large data pass `endless=True`: it then gives empty rows for ever, and your loop
        stops at the first global batch that has no weight.
        """
        return self.build_steps(endless=endless).map(operator.attrgetter("batch"))


Builder = TypeVar("Builder", bound=BaseBuilder)


def for_job(
    builder: Builder, row_maker: type[RowMaker], order_version: int, scoring: bool = False, fill_to: int = 0
) -> Builder:
    """Not a method, since row makers are no part of the public API. Unshuffled data has an order too."""
    builder = builder._with(
        "for_job", order_version=order_version, weights_matter=not scoring, fill_to=fill_to, run_checks_states=True
    )
    builder._row_maker = row_maker
    return builder


def _with_columns(split: Split, columns: Sequence[str] | str | None, use_dpo: bool) -> Split:
    own = split.columns.names
    names = (columns,) if isinstance(columns, str) else tuple(columns or own)
    if use_dpo:
        names = in_pair_order(names)
    elif is_labelled(split.columns) and names == own[:1]:
        names = own
    if names == own:
        return split
    if split.holdout_fraction:
        raise SettingsError(
            f"The manifest holds documents out by the content of {list(own)}, so reading {list(names)} would train on "
            "them. Give that as train_data_columns to `discover`."
        )
    return split.replace(columns=split.columns._replace(names=names), named_columns=None)


class PipelineBuilder(BaseBuilder):
    """Batches streamed from a manifest's shards: lossless, resumable, and the same on any number of hosts.

    Host `host_index` gets its consecutive rows of each global batch. `vocab_size` guards a column of
    token ids. `cache_dir` holds any seekable copies that validation has not made.

    >>> manifest = headrace.discover(headrace.DataOptions(dataset_path="builtin:python"))
    >>> report = headrace.train_tokenizer(manifest, headrace.TokenizerOptions(vocab_size=512))
    >>> dataset = (
    ...     headrace.PipelineBuilder(manifest, columns=["text"])
    ...     .with_tokenization(headrace.load_tokenizer(report.path))
    ...     .with_shuffling(seed=0)
    ...     .with_repeat(2)
    ...     .with_shift()
    ...     .with_batching(8, length=256, pack=True)
    ...     .with_prefetch(4)
    ...     .build()
    ... )
    >>> batches = iter(dataset)
    >>> state = batches.get_state()
    >>> first = next(batches)
    >>> batches.set_state(state)
    >>> first["inputs"].shape, bool((next(batches)["inputs"] == first["inputs"]).all())
    ((8, 256), True)
    """

    def __init__(
        self,
        manifest: Manifest,
        columns: Sequence[str] | str | None = None,
        *,
        split: str = "train",
        host_index: int = 0,
        host_count: int = 1,
        use_dpo: bool = False,
        vocab_size: int | None = None,
        cache_dir: str | None = None,
    ) -> None:
        splits = dict(manifest.splits())
        if split not in splits:
            raise SettingsError(f"The manifest has no split {split!r}. It has: {', '.join(splits)}.")
        self._split = _with_columns(splits[split], columns, use_dpo)
        copies = (each.layout.file for each in self._split.shards if each.layout and each.layout.file != each.file)
        first_copy = None if cache_dir else next(copies, None)
        self._cache = cache_of(first_copy) if first_copy else Cache(cache_dir)
        self._max_bad_fraction = manifest.max_bad_fraction
        spec = PipelineSpec(self._split.columns, host_index, host_count, vocab_size, self._split.tokenized_by)
        super().__init__(dataclasses.replace(spec, skips_damage=manifest.max_bad_fraction is not None), use_dpo)

    def _window_source(self) -> ManifestWindows:
        rows, split = self._rows(), self._split
        if isinstance(rows, ChatRows):
            split = split.replace(holds_conversations=True)
        elif split.kind == "conversations":
            raise SettingsError("The manifest holds conversations: call with_chat_template.")
        all_columns = self._spec.order_version == 1 and split.kind != "conversations"
        return ManifestWindows(laid_out(split, self._cache, all_columns), rows, self._max_bad_fraction)

    def count_lanes(self) -> int:
        return self._window_source().lanes

    def estimate_steps_per_epoch(self) -> float:
        return self._window_source().rows_per_epoch() / self._spec.batch_size

    @staticmethod
    def merge_states(states: Iterable[State]) -> State:
        """Joins all hosts' states of one step into one, from which any number of hosts restores at once.

        A single host's state restores anywhere too, but lanes that it lacks are replayed from their start.
        """
        first, *others = states
        if any((other["step"], other["identity"]) != (first["step"], first["identity"]) for other in others):
            raise SettingsError("These states are not of the same pipeline at the same step.")
        return first | {"lanes": {lane: at for state in (first, *others) for lane, at in state["lanes"].items()}}


def documents_given(builder: PipelineBuilder, state: State) -> Iterator[Documents] | None:
    """Those that stood whole in the batches before `state`, which holds every lane. None if that is all of them.
    Not a method, since `Documents` is no part of the public API."""
    windows = builder._window_source()
    return None if windows.has_given_all(state["lanes"]) else windows.given(state["lanes"])
