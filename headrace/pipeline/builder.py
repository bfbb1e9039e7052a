"""The public builder of the Grain pipeline."""

import operator
from collections.abc import Iterable, Sequence

import grain

from headrace.cache import Cache
from headrace.datasets.blocks import laid_out
from headrace.datasets.manifest import Manifest
from headrace.errors import SettingsError
from headrace.pipeline.base_builder import BaseBuilder
from headrace.pipeline.batches import State, Step, merge_states, step_dataset
from headrace.pipeline.rows import Batch
from headrace.pipeline.spec import PipelineSpec
from headrace.pipeline.window_source import ManifestWindows


class PipelineBuilder(BaseBuilder):
    """Batches streamed from a manifest's shards: lossless, resumable, and the same on any number of hosts.

    Host `host_index` gets its consecutive rows of each global batch. `vocab_size` guards a column of
    token ids. `cache_dir` holds seekable copies, if the manifest was not validated and needs any.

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
        names = [columns] if isinstance(columns, str) else columns or splits[split].columns.names
        self._split = splits[split].replace(columns=splits[split].columns._replace(names=tuple(names)))
        self._max_bad_fraction, self._cache = manifest.max_bad_fraction, Cache(cache_dir)
        spec = PipelineSpec(self._split.columns, host_index, host_count, vocab_size, self._split.tokenized_by)
        super().__init__(spec, use_dpo)

    def _window_source(self) -> ManifestWindows:
        rows = self._row_maker(self._spec)
        return ManifestWindows(laid_out(self._split, self._cache), rows, self._max_bad_fraction)

    def count_lanes(self) -> int:
        return self._window_source().lanes

    def estimate_steps_per_epoch(self) -> float:
        return self._window_source().rows_per_epoch() / self._spec.batch_size

    def build_steps(self, *, endless: bool = False) -> "grain.IterDataset[Step]":
        """Like `build`, but each element has the `batch`, its `tally` of tokens and the `state` after it."""
        return step_dataset(self._window_source(), endless)

    def build(self, *, endless: bool = False) -> "grain.IterDataset[Batch]":
        """A Grain dataset of batches, whose iterator has `get_state` and `set_state`.

        All hosts end at the same step. To know which, a host whose own lanes are exhausted computes the
        others' too. On large data pass `endless=True`: it then gives empty rows for ever, and your loop
        stops at the first global batch that has no weight.
        """
        return self.build_steps(endless=endless).map(operator.attrgetter("batch"))

    @staticmethod
    def merge_states(states: Iterable[State]) -> State:
        """Joins all hosts' states of one step into one, from which any number of hosts restores at once.

        A single host's state restores anywhere too, but lanes that it lacks are replayed from their start.
        """
        return merge_states(states)
