"""A folder of data as the hub, Spark or a person laid it out: its configs, its splits and their shards."""

import collections
import glob
import re
from collections.abc import Callable
from typing import Any

import pydantic
import yaml

from headrace import storage
from headrace.datasets import file_names
from headrace.datasets.file_names import TEST, TRAIN, VALIDATION
from headrace.datasets.lake_tables import DELTA_LOG, expand_live
from headrace.datasets.tfds_folder import ListedShard, ListedSplit, require_one_copy, split_by_name
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import format_by_name
from headrace.formats.interface import FileFormat
from headrace.limits import MAX_CONFIG_BYTES
from headrace.storage import File
from headrace.storage.patterns import name_matches

CARD_FILE = "README.md"
_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_LARGEST_HEADER = 8 * MAX_CONFIG_BYTES  # FineWeb 2 lists two thousand configs
_REVISION = re.compile(r"(^|/)(\d+\.\d+\.\d+|snapshots/[0-9a-f]{40})/")


class _SplitFiles(pydantic.BaseModel):
    split: str
    path: str | list[str]


class CardConfig(pydantic.BaseModel):
    """As a Hugging Face dataset declares it at the top of its README.md."""

    config_name: str = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str] | list[_SplitFiles] | None = None

    @property
    def patterns(self) -> dict[str, list[str]]:
        """For each split, relative to `data_dir`. Empty where the files' names are to tell."""
        files: list[Any] = [self.data_files] if isinstance(self.data_files, str) else self.data_files or []
        if files and isinstance(files[0], str):
            return {"train": files}
        return {each.split: [each.path] if isinstance(each.path, str) else each.path for each in files}


def declared_configs(card: File | None) -> dict[str, CardConfig]:
    if not card:
        return {}
    text = storage.range_reader(card)(0, _LARGEST_HEADER).decode("utf-8-sig", errors="replace")
    header = _HEADER.match(text)
    if not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        return {}
    try:
        # Without types, a config called `no` or `20231101.10` keeps its name.
        entries = yaml.load(header[1], getattr(yaml, "CBaseLoader", yaml.BaseLoader))["configs"] or []
        # Early cards list only the names.
        configs = [CardConfig.model_validate(each) for each in entries if not isinstance(each, str)]
    except (yaml.YAMLError, pydantic.ValidationError, RecursionError, TypeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise DataError(f"The configs at the top of {card.path} cannot be read: {reason}") from error
    return {config.config_name: config for config in configs}


def chosen_config(folder: str, name: str) -> CardConfig | None:
    """The one of that name, or the default. None if the folder declares none."""
    if not (configs := declared_configs(storage.stat(f"{folder}/{CARD_FILE}"))):
        return None
    defaults = [each for each in configs.values() if each.default or each.config_name == "default" or len(configs) == 1]
    if chosen := configs.get(name) if name else next(iter(defaults), None):
        return chosen
    problem = f"has no config {name!r}" if name else "holds several configs"
    raise SettingsError(f"{folder} {problem}. Give it as dataset_path, with a dataset_name of: {listed([*configs])}.")


def _is_shard(file: File) -> bool:
    """By its name, or by the lack of a suffix: Hive and Athena give their files none."""
    return bool(format_by_name(file.name)) or "." not in file.name


def _is_part_of_dataset(folder: str) -> bool:
    return "=" in folder or file_names.is_split_name(folder)


def _require_one_dataset(folder: str, paths: list[str]) -> None:
    revisions = sorted({path[: match.end() - 1] for path in paths if (match := _REVISION.search(path))})
    if len(revisions) > 1:
        raise SettingsError(f"{folder} holds several versions: {listed(revisions)}. Name one of them.")
    with_own_split = {
        top for top, _, rest in (path.partition("/") for path in paths) if file_names.split_of(rest) == TRAIN
    }
    configs = sorted(top for top in with_own_split if not _is_part_of_dataset(top))
    if len(configs) > 1:
        raise SettingsError(
            f"{folder} holds several datasets or configs. Set dataset_name to one of: {listed(configs)}. "
            "To train on all of them, give grain_train_files a pattern."
        )


class DeliveredFolder:
    """`config` names one that the README declares. `is_data` tells data from what else lies there."""

    def __init__(self, path: str, config: str = "", is_data: Callable[[File], bool] = _is_shard) -> None:
        self._is_data, self._config = is_data, chosen_config(path, config)
        self.path = storage.absolute(f"{path}/{self._config.data_dir}") if self._config else path
        self._ignored: set[str] = set()
        self._data: list[File] = []  # unless a README declares the splits
        self._unnamed: list[File] = []  # beside files that are named as training data
        self._doubtful: list[File] = []  # held out for a word that is only a part of their name
        declared = self._config.patterns.items() if self._config else ()
        self._patterns = {
            split: [storage.absolute(f"{self.path}/{each}") for each in paths] for split, paths in declared
        }
        self._splits = {split: self._data_matching(each) for split, each in self._patterns.items()} or self._by_names()

    def _inside(self, path: str) -> str:
        return path.removeprefix(f"{self.path}/")

    def _data_matching(self, patterns: list[str]) -> list[File]:
        found = [expand_live(pattern, self.path) for pattern in patterns]
        files = {file for listing in found for file in listing.files if not file_names.METADATA.fullmatch(file.name)}
        data = [file for file in files if not file_names.LEFTOVER.fullmatch(file.name) and self._is_data(file)]
        if any(format_by_name(file.name) for file in data):  # then a file without a suffix is no shard
            data = [file for file in data if "." in file.name]
        data = file_names.without_stray_json(data)
        self._ignored |= {f"{self._inside(folder)}/" for listing in found for folder in listing.folders}
        self._ignored |= {self._inside(file.path) for file in files - {*data}}
        return sorted(data, key=lambda file: file_names.natural_order(file.path))

    def _all_data(self) -> list[File]:
        """Beside data, a folder is more likely a backup than more data, unless its name says so."""
        files, folders = storage.list_folder(self.path)
        shards = [file for file in files if self._is_data(file) and not file_names.is_side_file(file.name)]
        has_data = any("." in file.name and not file.name.lower().endswith(".json") for file in shards)
        has_only_parts = DELTA_LOG in folders or all(map(_is_part_of_dataset, folders))
        if not has_data or has_only_parts:
            data = self._data_matching([f"{self.path}/**"])
            if has_only_parts or {*data}.isdisjoint(shards):
                return data
        parts = [*filter(_is_part_of_dataset, folders)]
        data = self._data_matching([f"{self.path}/*", *(f"{self.path}/{name}/**" for name in parts)])
        self._ignored -= {f"{name}/" for name in parts}
        return data

    def _spelled_split(self, file: File) -> str | None:
        """The split that a file names in full, as a numbered shard does, or one like `wiki.parquet` at the top."""
        path = self._inside(file.path)
        return file_names.stated_split(path) or (None if "/" in path else split_by_name(path))

    def _by_names(self) -> dict[str, list[File]]:
        """Train, validation and test, and each other name that numbered shards have, like `train_sft`."""
        self._data = self._all_data()
        paths = {file: self._inside(file.path) for file in self._data}
        _require_one_dataset(self.path, [*paths.values()])
        usual: dict[str, list[File]] = collections.defaultdict(list)
        stated: dict[str, list[File]] = collections.defaultdict(list)
        unnamed: list[File] = []
        for file, path in paths.items():
            if split := file_names.split_of(path):
                usual[split].append(file)
            else:
                unnamed.append(file)
            if name := file_names.stated_split(path):
                stated[name].append(file)
        if TRAIN in usual:
            self._unnamed = unnamed
        elif unnamed:
            held_out = (file for files in usual.values() for file in files)
            self._doubtful = [file for file in held_out if not file_names.names_a_split_outright(paths[file])]
            usual[TRAIN] = unnamed
        for split, files in usual.items():
            own = [self._spelled_split(file) for file in files]
            if split in own:  # then `train_small` is another split
                usual[split] = [file for file, name in zip(files, own, strict=True) if name in (split, None)]
                if split == TRAIN:
                    self._unnamed = [*self._unnamed, *sorted({*files} - {*usual[split]})]
        return usual | {
            name: files for name, files in stated.items() if name not in usual and files != usual.get(TRAIN)
        }

    @property
    def split_names(self) -> list[str]:
        return [*self._splits]

    def usual_name(self, split: str) -> str | None:
        """The dataset's own name for train, validation or test."""
        alike = [name for name in self._splits if file_names.usual_split(name) == split]
        if split in alike:
            return split
        return alike[0] if len(alike) == 1 else None

    def best_split(self, for_training: bool) -> str:
        """What the folder means when no split is named."""
        wanted = (TRAIN,) if for_training else (VALIDATION, TEST, TRAIN)
        only = self.split_names[0] if len(self._splits) == 1 else TRAIN
        return next(filter(None, map(self.usual_name, wanted)), only)

    def notes(self) -> list[str]:
        notes = file_names.ignored_note(self.path, [name for name in self._ignored if not name.startswith(".git")])
        if names := [self._inside(file.path) for file in self._unnamed]:
            notes.append(f"Left out of the train split of {self.path}, as they are not named so: {listed(names)}.")
        if names := [self._inside(file.path) for file in self._doubtful]:
            notes.append(
                f"Left out of the train split of {self.path}, as they are named like held-out data: {listed(names)}. "
                "To train on them, give grain_train_files a pattern."
            )
        for split, patterns in self._patterns.items():
            paths = [file.path for file in self._splits[split]]
            unmatched = [each for each in patterns if not any(name_matches(path, each) for path in paths)]
            names = [name for name in map(self._inside, unmatched) if glob.has_magic(name)]
            if paths and names:
                notes.append(f"No data matches {listed(names)}, which the README of {self.path} gives for {split}.")
        return notes

    def others_note(self, split: str) -> list[str]:
        others = {file for files in self._splits.values() for file in files} - {*self.files(split), *self._unnamed}
        left = sorted(self._inside(file.path) for file in others)
        return [f"{self.path} stands for its {split} split. Left out: {listed(left)}."] if left else []

    def _own_name(self, split: str) -> str:
        if not self._splits:
            held = f" It holds: {listed(sorted(self._ignored))}." if self._ignored else ""
            kinds = "TFRecord, ArrayRecord, Parquet or JSON Lines files, and no documents"
            fix = "Of CSV or source code, `headrace convert` makes a dataset."
            raise SettingsError(f"{self.path} holds no {kinds}.{held} {fix}")
        if not (name := split if split in self._splits else self.usual_name(split)):
            raise SettingsError(f"{self.path} has no split {split!r}. It has: {listed(self.split_names)}.")
        return name

    def files(self, split: str) -> list[File]:
        is_known = split in self._splits or self.usual_name(split)
        if not is_known and (files := [file for file in self._data if self._spelled_split(file) == split]):
            return files
        name = self._own_name(split)
        files = self._splits[name]
        if not files:
            there = [f"{each}/" for each in storage.list_folder(self.path).folders if not each.startswith(".")]
            raise SettingsError(
                f"No data matches {listed(self._patterns[name])}, which README.md gives for {name}. Download it, or "
                f"choose another config with dataset_name. {self.path} holds: {listed(there)}."
            )
        return files

    def absent(self, split: str, files: list[File]) -> list[str]:
        """Numbered siblings, and files that the README names in full."""
        siblings = file_names.absent_siblings(file.path for file in files)
        patterns = self._patterns[self._own_name(split)] if self._patterns else []
        if not patterns:
            return siblings
        named = {each for each in patterns if not glob.has_magic(self._inside(each))}
        named -= {file.path for file in self.files(split)}
        return sorted({*named, *(path for path in siblings if any(name_matches(path, each) for each in patterns))})

    def split(self, name: str, wanted: FileFormat | None) -> ListedSplit:
        files, file_format = file_names.of_one_format(self.path, self.files(name), wanted)
        require_one_copy(self.path, [self._inside(file.path) for file in files])
        shards = [ListedShard(file.path, file, None) for file in files]
        shards += [ListedShard(path, None, None) for path in self.absent(name, files)]
        return ListedSplit(file_format, sorted(shards, key=lambda shard: file_names.natural_order(shard.path)))
