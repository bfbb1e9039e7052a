"""The public builder of the Grain pipeline."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from headrace.cache import Cache
from headrace.datasets.blocks import laid_out
from headrace.datasets.manifest import FIRST_RULES, LATEST_RULES, Manifest
from headrace.datasets.tuning_columns import in_pair_order
from headrace.errors import SettingsError
from headrace.formats.interface import Documents, is_labelled
from headrace.formats.seekable_copy import cache_of
from headrace.pipeline.base_builder import BaseBuilder
from headrace.pipeline.batches import State
from headrace.pipeline.chat_rows import ChatRows
from headrace.pipeline.spec import PipelineSpec
from headrace.pipeline.window_source import ManifestWindows


class PipelineBuilder(BaseBuilder):
    """Batches streamed from a manifest's shards: lossless, resumable, and the same on any number of hosts.

    Host `host_index` gets its consecutive rows of each global batch. `vocab_size` guards a column of
    token ids. `cache_dir` holds any seekable copies that validation has not made.

    >>> manifest = headrace.discover(headrace.DataOptions(dataset_path="builtin:python"))
    >>> report = headrace.train_tokenizer(manifest, headrace.TokenizerOptions(vocab_size=512))
    >>> dataset = (
    ...     headrace.PipelineBuilder(manifest, columns=["text"])
    ...     .with_tokenization(headrace.load_tokenizer(report.path))
    ...     .with_shuffling(seed=0, order_version=2)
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
        names = [columns] if isinstance(columns, str) else columns or splits[split].columns.names
        if use_dpo:
            names = in_pair_order(names)
        elif is_labelled(splits[split].columns) and tuple(names) == splits[split].columns.names[:1]:
            names = splits[split].columns.names
        if splits[split].holdout_fraction and tuple(names) != splits[split].columns.names:
            raise SettingsError(
                f"The manifest holds documents out by the content of {list(splits[split].columns.names)}, so reading "
                f"{list(names)} would train on them. Give that as train_data_columns to `discover`."
            )
        self._split = splits[split]
        if tuple(names) != self._split.columns.names:
            self._split = self._split.replace(
                columns=self._split.columns._replace(names=tuple(names)), named_columns=None
            )
        copies = (each.layout.file for each in self._split.shards if each.layout and each.layout.file != each.file)
        self._cache = cache_of(copy) if not cache_dir and (copy := next(copies, None)) else Cache(cache_dir)
        self._max_bad_fraction = manifest.max_bad_fraction
        spec = PipelineSpec(self._split.columns, host_index, host_count, vocab_size, self._split.tokenized_by)
        super().__init__(dataclasses.replace(spec, skips_damage=manifest.max_bad_fraction is not None), use_dpo)

    def _window_source(self, rules: int = LATEST_RULES) -> ManifestWindows:
        rows = self._rows(rules := min(rules, self._split.rules))
        # The first order follows the blocks that the first rules gave.
        follows_first = self._spec.order_version == 1 and not isinstance(rows, ChatRows)
        for_blocks = self._split.replace(rules=FIRST_RULES if follows_first else rules)
        if isinstance(rows, ChatRows):
            for_blocks = for_blocks.replace(holds_conversations=True)
        elif for_blocks.holds_conversations:
            raise SettingsError("The manifest holds conversations: call with_chat_template.")
        return ManifestWindows(laid_out(for_blocks, self._cache).replace(rules=rules), rows, self._max_bad_fraction)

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
    windows = builder._window_source(state.get("rules", FIRST_RULES))
    return None if windows.has_given_all(state["lanes"]) else windows.given(state["lanes"])
