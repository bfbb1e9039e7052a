"""From settings to a manifest."""

import functools

from headrace import storage
from headrace.cache import Cache
from headrace.datasets import builtin
from headrace.datasets.file_patterns import source_from_pattern
from headrace.datasets.manifest import EVAL, Manifest, Split
from headrace.datasets.options import BUILTIN_DATASET, DataOptions, parse_mixture
from headrace.datasets.selection import select
from headrace.datasets.split_syntax import parse_split
from headrace.datasets.tfds_folder import TfdsFolder
from headrace.datasets.tfds_names import resolve_name
from headrace.errors import SettingsError
from headrace.formats.interface import Columns


def _with_change_times(split: Split) -> Split:
    return split.with_shards(lambda _, shard: shard.replace(change_time=storage.change_time(shard.file)))


class _Discovery:
    def __init__(self, options: DataOptions, cache: Cache) -> None:
        self.options = options
        self.notes: list[str] = []
        self._root = builtin.build(cache) if options.dataset_path == BUILTIN_DATASET else options.dataset_path

    def _folder(self, name: str, split: str) -> TfdsFolder:
        def is_complete(folder: TfdsFolder) -> bool:
            names = {term.name for term in parse_split(split, folder.split_names)} & {*folder.split_names}
            return all(shard.file for name in names for shard in folder.split(name, None).shards)

        if not self._root:
            raise SettingsError(
                "No data is set. Give dataset_path (and dataset_name) for a TFDS dataset, or grain_train_files "
                "for a file pattern. `headrace run demo` brings its own."
            )
        folder = resolve_name(self._root, name, is_complete, self.notes)
        self.notes += folder.notes()
        return folder

    @functools.cached_property
    def _train_folder(self) -> TfdsFolder:
        return self._folder(self.options.dataset_name, self.options.train_split)

    def _from_tfds(self, folder: TfdsFolder, split: str, columns: Columns) -> Split:
        source = select(folder, split, self.options.grain_file_type)
        return _with_change_times(Split(name=f"{split} of {folder.path}", sources=(source,), columns=columns))

    def _from_patterns(self, files: str, columns: Columns) -> Split:
        wanted = self.options.grain_file_type
        sources = (source_from_pattern(*part, wanted, self.notes) for part in parse_mixture(files))
        return _with_change_times(Split(name=files, sources=tuple(sources), columns=columns))

    def train(self) -> Split:
        options = self.options
        columns = Columns(options.train_data_columns, not options.tokenize_train_data)
        if options.grain_train_files:
            if options.train_split != "train":
                raise SettingsError(
                    f"train_split={options.train_split} applies to a TFDS dataset, but grain_train_files is set. "
                    "Give the folder as dataset_path instead, or leave train_split unset."
                )
            return self._from_patterns(options.grain_train_files, columns)
        return self._from_tfds(self._train_folder, options.train_split, columns)

    def eval_sets(self) -> dict[str, Split]:
        options = self.options
        tokenize = options.tokenize_train_data if options.tokenize_eval_data is None else options.tokenize_eval_data
        columns = Columns(options.eval_data_columns or options.train_data_columns, not tokenize)
        named = {name: self._from_patterns(files, columns) for name, files in options.eval_patterns.items()}
        return named if EVAL in named or not (usual := self._evaluation(columns)) else {EVAL: usual} | named

    def _evaluation(self, columns: Columns) -> Split | None:
        options = self.options
        if options.grain_eval_files:
            return self._from_patterns(options.grain_eval_files, columns)
        automatic = options.eval_split == "auto"
        split = "validation" if automatic else options.eval_split
        if split.lower() in ("", "none"):
            return None
        if options.eval_dataset_name:
            return self._from_tfds(self._folder(options.eval_dataset_name, split), split, columns)
        if automatic and (options.grain_train_files or not self._root or split not in self._train_folder.split_names):
            return None
        if not self._root:
            self.notes.append(f"eval_split={split} is not used: with file patterns, evaluation takes grain_eval_files.")
            return None
        return self._from_tfds(self._train_folder, split, columns)

    def manifest(self, train: Split) -> Manifest:
        return Manifest(train=train).with_splits(self.eval_sets()).replace(notes=tuple(dict.fromkeys(self.notes)))


def discover_eval_sets(options: DataOptions, cache: Cache) -> Manifest:
    """With an empty training split. Missing shards are left for validation."""
    nothing = Split(name="no training data", sources=(), columns=Columns(("text",), token_ids=False))
    return _Discovery(options, cache).manifest(nothing)


def discover(options: DataOptions, *, cache_dir: str | None = None, allow_missing: bool = False) -> Manifest:
    """Resolves a TFDS name or file patterns to ordered shards. Reads records only to locate a slice.

    A missing shard raises `DataError`, unless `allow_missing` leaves it for `validate` to report
    with all other problems.

    >>> options = headrace.DataOptions(dataset_path="builtin:python", train_split="train[:100]")
    >>> headrace.discover(options).train.records
    100
    """
    discovery = _Discovery(options.with_absolute_paths(), Cache(cache_dir))
    manifest = discovery.manifest(discovery.train())
    if not allow_missing:
        for _, split in manifest.splits():
            split.require_complete()
    return manifest
