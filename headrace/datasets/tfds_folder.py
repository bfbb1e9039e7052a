"""One version folder of a TFDS dataset: its splits and their shards, by metadata or else by file names."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pydantic

from headrace import storage
from headrace.datasets import file_names
from headrace.datasets.manifest import RawIds
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import COMPRESSED, FORMATS, format_by_name
from headrace.formats.interface import FileFormat
from headrace.limits import MAX_METADATA_BYTES
from headrace.storage import File, Listing

# What features.json's three generations put between a feature's name and its description.
_WRAPPERS = {"featuresDict", "features", "content", "tensor", "jsonFeature", "json"}
_INTEGERS = {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SUFFIX = rf"(\.({'|'.join(each.suffix_pattern for each in FORMATS.values())}))?"
_COMPRESSED_SUFFIX = rf"({COMPRESSED}|\.(zlib|zz|z))?"
# A TFDS dataset name holds no hyphen, so the first one ends it. Hugging Face puts the suffix last.
_SHARD_NAME = re.compile(
    rf"(?P<prefix>[^-]+-)?(?P<split>[\w-]+?){_SUFFIX}(-(?P<index>\d+)(-of-\d+)?)?{_SUFFIX}{_COMPRESSED_SUFFIX}"
)
_NAME_WITHOUT_PREFIX = re.compile(r"(?P<split>\w+)(\.\w+)?-\d+(-of-\d+)?(-[0-9a-f]+)?(\..*)?")


def _raw_tensors(node: Any, names: tuple[str, ...]) -> Iterator[RawIds]:
    if not isinstance(node, dict):
        return
    if node.get("encoding") in ("bytes", "zlib") and str(node.get("dtype")) in _INTEGERS:
        yield RawIds("/".join(names), node["dtype"], node["encoding"] == "zlib")
    for key, value in node.items():
        inner = json.loads(value) if key == "json" and isinstance(value, str) else value
        is_feature = isinstance(inner, dict) and any(
            isinstance(inner.get(each), str) for each in ("pythonClassName", "type")
        )
        yield from _raw_tensors(inner, names if key in _WRAPPERS and not is_feature else (*names, key))


def raw_ids_in(folder: str) -> tuple[RawIds, ...]:
    """The columns that hold token ids as raw bytes, by features.json."""
    file = storage.stat(f"{folder}/features.json")
    with contextlib.suppress(ValueError, RecursionError):  # then the columns are read as they are
        if file and file.size <= MAX_METADATA_BYTES:
            return tuple(_raw_tensors(json.loads(storage.read(file.path)), ()))
    return ()


class _SplitInfo(pydantic.BaseModel):
    name: str
    shardLengths: list[pydantic.NonNegativeInt] = []
    numShards: pydantic.NonNegativeInt = 0
    filepathTemplate: str = DEFAULT_TEMPLATE


class _DatasetInfo(pydantic.BaseModel):
    name: str = ""
    fileFormat: str = ""
    splits: list[_SplitInfo] = []


class ListedShard(NamedTuple):
    path: str
    file: File | None  # None: promised, but not there
    records: int | None


class ListedSplit(NamedTuple):
    format: FileFormat
    shards: list[ListedShard]


def split_by_name(name: str) -> str | None:
    if file_names.LEFTOVER.fullmatch(name) or format_by_name(name) in (None, "jsonl"):
        return None
    match = _NAME_WITHOUT_PREFIX.fullmatch(name) or _SHARD_NAME.fullmatch(name)
    return match["split"] if match else None


def holds_dataset(listing: Listing) -> bool:
    return any(file.name == file_names.METADATA_FILE or split_by_name(file.name) for file in listing.files)


class TfdsFolder:
    def __init__(self, path: str, listing: Listing) -> None:
        self.path, self._listing = path, listing
        metadata = next((file for file in listing.files if file.name == file_names.METADATA_FILE), None)
        info = self._read_info(metadata) if metadata else None
        self.has_metadata = info is not None
        self.has_features = any(file.name == "features.json" for file in listing.files)
        self._info = info or _DatasetInfo()

    def _read_info(self, metadata: File) -> _DatasetInfo | None:
        """None for the file of that name which Hugging Face writes."""
        path, size, _ = metadata
        if size > MAX_METADATA_BYTES:
            raise DataError(f"{path} has {size:,} bytes, over the limit of {MAX_METADATA_BYTES:,} for metadata.")
        try:
            fields = json.loads(storage.read(path))
            of_the_hub = isinstance(fields, dict) and (isinstance(fields.get("splits"), dict) or "homepage" in fields)
            return None if of_the_hub else _DatasetInfo.model_validate(fields)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise DataError(f"{path} is not TFDS metadata: {where}: {first['msg']}.") from error
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}.") from error

    @property
    def split_names(self) -> list[str]:
        if self._info.splits:
            return [split.name for split in self._info.splits]
        return sorted({split for file in self._listing.files if (split := split_by_name(file.name))})

    def usual_name(self, split: str) -> str | None:
        return split if split in self.split_names else None

    def notes(self) -> list[str]:
        names = [file.name for file in self._listing.files if file_names.LEFTOVER.fullmatch(file.name)]
        templates = [each.filepathTemplate.replace("{SPLIT}", each.name) for each in self._info.splits]
        folders = [f"{name}/" for name in self._listing.folders]
        unused = [folder for folder in folders if not any(each.startswith(folder) for each in templates)]
        return file_names.ignored_note(self.path, names + unused)

    def split(self, name: str, wanted: FileFormat | None) -> ListedSplit:
        if name not in self.split_names:
            raise SettingsError(f"{self.path} has no split {name!r}. It has: {listed(self.split_names)}.")
        info = next((split for split in self._info.splits if split.name == name), None)
        if info and (info.shardLengths or info.numShards):
            by_format = {each: self._by_metadata(info, each) for each in FORMATS}
        else:
            by_format = {each: self._by_names(name, each) for each in FORMATS}
        present = [each for each, shards in by_format.items() if any(shard.file for shard in shards)]
        stated = format_by_name(f".{self._info.fileFormat}")
        if wanted and present and wanted not in present:
            raise SettingsError(
                f"grain_file_type={wanted}, but {name} in {self.path} is stored as {' and '.join(present)}."
            )
        chosen = wanted or (stated if stated in present or not present else present[0]) or "tfrecord"
        return ListedSplit(chosen, by_format[chosen])

    def _by_names(self, split: str, file_format: FileFormat) -> list[ListedShard]:
        of_split = (file for file in self._listing.files if split_by_name(file.name) == split)
        files = {file.path: file for file in of_split if format_by_name(file.name) == file_format}
        require_one_copy(self.path, [file.name for file in files.values()])
        paths = sorted([*files, *file_names.absent_siblings(files)], key=file_names.natural_order)
        return [ListedShard(path, files.get(path), None) for path in paths]

    def _by_metadata(self, split: _SplitInfo, file_format: FileFormat) -> list[ListedShard]:
        count = len(split.shardLengths) or split.numShards
        file_names.require_plausible(count, f"{self.path}/{file_names.METADATA_FILE}")
        width = max(5, len(str(count)))
        template = split.filepathTemplate.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
        suffix = FORMATS[file_format].tfds_suffix
        values = {"{SPLIT}": split.name, "{FILEFORMAT}": suffix, "{NUM_SHARDS}": f"{count:0{width}d}"}
        named_format = format_by_name(template) or format_by_name(f".{self._info.fileFormat}")
        if "{FILEFORMAT}" not in template and file_format != (named_format or "tfrecord"):
            return []
        for variable, value in values.items():
            template = template.replace(variable, value)
        inner, _, template = template.rpartition("/")
        folder = f"{self.path}/{inner.replace('{DATASET}', self._info.name)}" if inner else self.path
        expression = re.escape(template).replace(r"\{DATASET\}", "(?P<prefix>[^.].*)", 1)
        matcher = re.compile(expression.replace(r"\{SHARD_INDEX\}", r"(?P<index>\d+)", 1) + _COMPRESSED_SUFFIX)

        # The prefix may differ from the dataset's name; `-train` must still not take `-extra-train`.
        others = [f"-{other.name}" for other in self._info.splits if other.name.endswith(f"-{split.name}")]
        by_prefix: dict[str, dict[int, File]] = {}
        for file in (storage.list_folder(folder) if inner else self._listing).files:
            if match := matcher.fullmatch(file.name):
                prefix, index = match.groupdict().get("prefix", ""), int(match.groupdict().get("index", 0))
                if not f"{prefix}-{split.name}".endswith(tuple(others)):
                    by_prefix.setdefault(prefix, {}).setdefault(index, file)  # a plain file sorts before its .gz
        if len(by_prefix) > 1 and self._info.name not in by_prefix:
            raise SettingsError(
                f"{folder} holds {split.name} under several prefixes: {listed(sorted(by_prefix))}. "
                "Pick one with grain_train_files."
            )
        prefix = self._info.name if self._info.name in by_prefix else next(iter(by_prefix), self._info.name)
        found, template = by_prefix.get(prefix, {}), template.replace("{DATASET}", prefix)
        shards = []
        for index in range(count):
            there, promised = found.get(index), f"{folder}/{template}".replace("{SHARD_INDEX}", f"{index:0{width}d}")
            records = split.shardLengths[index] if split.shardLengths else None
            shards.append(ListedShard(there.path if there else promised, there, records))
        return shards


def require_one_copy(folder: str, names: list[str]) -> None:
    """A shard beside its own compressed copy would be trained on twice."""
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(re.sub(f"{_COMPRESSED_SUFFIX}$", "", name, count=1), name)) != name:
            shorter, longer = sorted((name, other), key=len)
            copy = "the same name uncompressed" if longer.startswith(f"{shorter}.") else shorter
            raise SettingsError(
                f"{folder} holds both {longer} and {copy}. Remove one, or give a pattern that matches only one."
            )
