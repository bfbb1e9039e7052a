"""From settings to a manifest."""

import contextlib
import functools
from collections.abc import Mapping

from headrace import storage
from headrace.cache import Cache
from headrace.datasets import builtin
from headrace.datasets.document_folder import DocumentFolder
from headrace.datasets.file_names import TRAIN, VALIDATION, held_out_note
from headrace.datasets.file_patterns import source_from_pattern
from headrace.datasets.manifest import EVAL, Manifest, Shard, Source, Split
from headrace.datasets.options import BUILTIN_DATASET, UNNAMED, DataOptions, parse_mixture
from headrace.datasets.split_syntax import Folder, parse_split, select
from headrace.datasets.tfds_folder import TfdsFolder, raw_ids_in
from headrace.datasets.tfds_names import resolve_name
from headrace.datasets.tuning_splits import column_types, with_kind
from headrace.errors import HeadraceError, SettingsError
from headrace.formats import DOCUMENTS
from headrace.formats.interface import Columns


def _with_raw_ids(source: Source, columns: Columns, role: str, folder: str) -> Source:
    raw_ids = raw_ids_in(folder)
    if columns.token_ids:
        return source.replace(raw_ids=raw_ids)
    if as_text := {each.column.replace("/", ".") for each in raw_ids} & {*columns.names}:
        raise SettingsError(
            f"In {folder}, the column {min(as_text)!r} holds token ids. Set tokenize_{role}_data=false."
        )
    return source


def _as_it_is_now(stored: Source) -> Source:
    """The same files and slices, with their present stamps and without what validation has found."""
    shards, missing = [], []
    for shard in stored.shards:
        if file := storage.stat(shard.file.path):
            promised = None if shard.digest else shard.records  # full validation has put its own count there
            shards.append(Shard(file=file, slice=shard.slice, records=promised))
        else:
            missing.append(shard.file.path)
    return stored.replace(shards=tuple(shards), missing=tuple(missing))


def _of_one_kind_each(sets: dict[str, Split]) -> dict[str, Split]:
    """One score for text and conversations together would let either hide a loss on the other."""
    parted = {}
    for name, split in sets.items():
        if split.is_plain_text or not split.has_text:
            parted[name] = split
        elif (other := f"{name}-conversations") in sets:
            raise SettingsError(f"The conversations of the set {name} need the name {other}. Rename that set.")
        else:
            parted |= {name: split.only_text(), other: split.without_text()}
    return parted


class _Discovery:
    def __init__(self, options: DataOptions, cache: Cache, stored: Mapping[str, Split]) -> None:
        self.options, self._cache, self._stored = options, cache, stored
        self.notes: list[str] = []
        self._root = builtin.build(cache) if options.dataset_path == BUILTIN_DATASET else options.dataset_path

    def _folder(self, name: str, split: str) -> Folder:
        def is_complete(folder: TfdsFolder) -> bool:
            names = {term.name for term in parse_split(split, folder.split_names)} & {*folder.split_names}
            return all(shard.file for name in names for shard in folder.split(name, None).shards)

        if not self._root:
            raise SettingsError(
                "No data is set. Give dataset_path (and dataset_name) for a dataset's folder, or grain_train_files "
                "for a file pattern. `headrace run demo` brings its own."
            )
        path = storage.absolute(f"{self._root}/{name}")
        list_folder = functools.cache(storage.list_folder)
        documents = DocumentFolder.at(path, self.options.grain_file_type, self._cache, list_folder)
        folder = documents or resolve_name(self._root, name, is_complete, self.notes, list_folder)
        self.notes += folder.notes()
        return folder

    @functools.cached_property
    def _train_folder(self) -> Folder:
        return self._folder(self.options.dataset_name, self.options.train_split)

    def _split(self, name: str, sources: list[Source], columns: Columns, role: str) -> Split:
        split = Split(name=name, sources=tuple(sources), columns=columns)
        split = with_kind(split, self.options, self._cache, is_for_training=role == TRAIN)
        if self.options.redact and split.columns.token_ids:
            raise SettingsError(f"redact needs text, and {name} holds token ids. Redact it before it is tokenized.")
        split = split.read_with(redact=self.options.redact)
        return split.with_shards(lambda _, shard: shard.replace(change_time=storage.change_time(shard.file)))

    def _from_stored(self, columns: Columns, role: str) -> Split:
        stored = self._stored[role]
        self.notes.append(f"An earlier release began this run, so {stored.name} means the files of its manifest.")
        return self._split(stored.name, [*map(_as_it_is_now, stored.sources)], columns, role)

    def _from_folder(self, folder: Folder, split: str, columns: Columns, role: str) -> Split:
        source = select(folder, split, self.options.grain_file_type)
        if role == TRAIN and split.startswith(TRAIN) and "+" not in split and source.format != DOCUMENTS:
            paths = [each.file.path.removeprefix(f"{folder.path}/") for each in source.shards]
            self.notes += held_out_note(folder.path, paths)
        if isinstance(folder, TfdsFolder) and folder.has_features:
            source = _with_raw_ids(source, columns, role, folder.path)
        return self._split(f"{split} of {folder.path}", [source], columns, role)

    def _from_patterns(self, files: str, columns: Columns, role: str) -> Split:
        sources = []
        for pattern, weight in parse_mixture(files):
            source = source_from_pattern(
                pattern, self.options.grain_file_type, self.notes, self._cache, for_training=role == TRAIN
            )
            if source.shards and source.format not in ("jsonl", DOCUMENTS):
                source = _with_raw_ids(source, columns, role, source.shards[0].file.path.rpartition("/")[0])
            sources.append(source.replace(weight=weight))
        return self._split(files, sources, columns, role)

    @functools.cached_property
    def all_training_data(self) -> Split:
        options = self.options
        columns = Columns(options.train_data_columns, not options.tokenize_train_data)
        if TRAIN in self._stored:
            return self._from_stored(columns, TRAIN)
        if options.grain_train_files:
            if options.train_split != TRAIN:
                raise SettingsError(
                    f"train_split={options.train_split} applies to dataset_path, but grain_train_files is set. "
                    "Give the folder as dataset_path instead, or leave train_split unset."
                )
            return self._from_patterns(options.grain_train_files, columns, TRAIN)
        return self._from_folder(self._train_folder, options.train_split, columns, TRAIN)

    def _eval_sets(self) -> dict[str, Split]:
        options = self.options
        tokenize = options.tokenize_train_data if options.tokenize_eval_data is None else options.tokenize_eval_data
        columns = Columns(options.eval_data_columns or options.train_data_columns, not tokenize)
        named = {name: self._from_patterns(files, columns, EVAL) for name, files in options.eval_patterns.items()}
        first = named.get(EVAL) or self._evaluation(columns)
        if options.holdout_fraction and first:
            self.notes.append(f"holdout_fraction is not used, as there is evaluation data: {first.name}.")
        elif options.holdout_fraction:
            whole, fraction = self.all_training_data, options.holdout_fraction
            first = whole.replace(name=f"{fraction:.3g} of {whole.name}", holdout_fraction=fraction, is_held_out=True)
        return _of_one_kind_each({EVAL: first} | named if first else named)

    def _evaluation(self, columns: Columns) -> Split | None:
        options, split = self.options, self.options.eval_split
        if EVAL in self._stored:
            return self._from_stored(columns, EVAL)
        if options.grain_eval_files:
            return self._from_patterns(options.grain_eval_files, columns, EVAL)
        if split.lower() in ("", "none"):
            return None
        if options.eval_dataset_name:
            split = VALIDATION if split == "auto" else split
            return self._from_folder(self._folder(options.eval_dataset_name, split), split, columns, EVAL)
        if split == "auto":
            own = self._train_folder.usual_name(VALIDATION) if self._root and not options.grain_train_files else None
            return self._from_folder(self._train_folder, own, columns, EVAL) if own else None
        if not self._root:
            self.notes.append(f"eval_split={split} is not used: with file patterns, evaluation takes grain_eval_files.")
            return None
        return self._from_folder(self._train_folder, split, columns, EVAL)

    def manifest(self, with_training: bool) -> Manifest:
        nothing = Split(name="no training data", sources=(), columns=Columns(("text",), token_ids=False))
        manifest = Manifest(train=self.all_training_data if with_training else nothing).with_splits(self._eval_sets())
        if manifest.eval and manifest.eval.is_held_out and with_training:
            manifest = manifest.replace(train=manifest.train.replace(holdout_fraction=self.options.holdout_fraction))
        return manifest.replace(notes=tuple(dict.fromkeys(self.notes)))


def discover_eval_sets(options: DataOptions, cache: Cache) -> Manifest:
    """With an empty training split. Missing shards are left for validation."""
    return _Discovery(options, cache, {}).manifest(with_training=False)


def discover_all(options: DataOptions, cache: Cache, stored: Mapping[str, Split]) -> Manifest:
    """The splits in `stored` keep their files, and are not listed again. Missing shards are left for validation."""
    return _Discovery(options.with_absolute_paths(), cache, stored).manifest(with_training=True)


def has_its_columns(options: DataOptions, cache: Cache) -> bool:
    """False only if the training data can be read, and each of its sources starts without a named column."""
    as_text = {"train_data_columns": UNNAMED, "tokenize_train_data": True, "use_sft": False, "use_dpo": False}
    with contextlib.suppress(HeadraceError):  # discovery names the fault
        sources = _Discovery(options.model_copy(update=as_text), cache, {}).all_training_data.sources
        named = {name.partition(".")[0] for name in options.train_data_columns}
        found = ({name.partition(".")[0] for name in column_types(source, cache)} for source in sources)
        return any(not each or named <= each for each in found)
    return True


def discover(options: DataOptions, *, cache_dir: str | None = None, allow_missing: bool = False) -> Manifest:
    """Resolves a dataset's folder or file patterns to ordered shards. Reads records only to locate a slice, and
    to tell the shape of tuning data and token ids.

    A missing shard raises `DataError`, unless `allow_missing` leaves it for `validate` to report
    with all other problems.

    >>> options = headrace.DataOptions(dataset_path="builtin:python", train_split="train[:100]")
    >>> headrace.discover(options).train.records
    100
    """
    manifest = discover_all(options, Cache(cache_dir), {})
    if not allow_missing:
        for _, split in manifest.splits():
            split.require_complete()
    return manifest
