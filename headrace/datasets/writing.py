"""Writes records as a TFDS dataset that tensorflow-datasets opens too."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from headrace import storage
from headrace.datasets.claims import claimed, scratch_folder
from headrace.datasets.file_names import METADATA_FILE
from headrace.datasets.tfds_folder import DEFAULT_TEMPLATE
from headrace.errors import DataError, SettingsError
from headrace.formats.examples import serialize
from headrace.formats.frames import frame
from headrace.limits import MAX_RECORD_BYTES
from headrace.meter import Meter

Record = Mapping[str, bytes | list[int]]

SHARD_BYTES = 256 << 20
_UNFINISHED = ".unfinished"
_NAME = re.compile(r"(?P<name>[A-Za-z]\w*)(/(?P<config>\w[\w.-]*))?(:(?P<version>\d+\.\d+\.\d+))?", re.ASCII)
_FEATURES = "tensorflow_datasets.core.features"
_DICTIONARY = f"{_FEATURES}.features_dict.FeaturesDict"
_TEXT = {"pythonClassName": f"{_FEATURES}.text_feature.Text", "text": {}}
_TOKEN_IDS = {
    "pythonClassName": f"{_FEATURES}.tensor_feature.Tensor",
    "tensor": {"dtype": "int64", "encoding": "none", "shape": {"dimensions": ["-1"]}},
}


class DatasetExistsError(SettingsError): ...


class _Name(NamedTuple):
    dataset: str
    config: str | None
    version: str

    @classmethod
    def parse(cls, name: str) -> "_Name":
        if not (match := _NAME.fullmatch(name.strip())):
            raise SettingsError(
                f"{name!r} is no TFDS name. Use letters, digits and underscores, as name[/config][:1.0.0]."
            )
        return cls(match["name"], match["config"], match["version"] or "1.0.0")

    def folder_in(self, root: str) -> str:
        return "/".join(filter(None, (root, *self)))


class DatasetWriter:
    """Collects splits in a scratch folder. No shard appears in `folder` until `finish`, and the metadata last."""

    def __init__(self, folder: str, name: _Name, scratch: str, shard_bytes: int) -> None:
        self.folder = folder
        self._name, self._config, self._version = name
        self._scratch, self._shard_bytes = scratch, shard_bytes
        self._features: dict[str, object] = {}
        self._splits: list[dict[str, object]] = []
        self._shard_names: dict[str, str] = {}  # by scratch file
        self.shard_lengths: dict[str, list[int]] = {}

    def add_split(self, split: str, records: Iterable[Record]) -> None:
        if split == "all" or not re.fullmatch(r"\w[\w-]*", split, re.ASCII):
            raise SettingsError(
                f"{split!r} cannot name a split. Use letters, digits, underscores and hyphens, and not `all`."
            )
        if split in self.shard_lengths:
            raise SettingsError(f"Two splits would be named {split}. Rename one.")
        lengths: list[int] = []
        total, out = 0, None
        with contextlib.ExitStack() as current:
            for record in records:
                self._features = self._features or {
                    name: _TEXT if isinstance(value, bytes) else _TOKEN_IDS for name, value in record.items()
                }
                payload = serialize(record)
                if len(payload) > MAX_RECORD_BYTES:
                    raise DataError(
                        f"Document {sum(lengths) + 1:,} of {split} has {len(payload):,} bytes, over the limit "
                        f"of {MAX_RECORD_BYTES:,}. Split it into smaller documents."
                    )
                if out is None or out.tell() >= self._shard_bytes:
                    current.close()
                    out = current.enter_context(open(f"{self._scratch}/{split}.{len(lengths)}", "wb"))
                    lengths.append(0)
                out.write(frame(payload))
                lengths[-1] += 1
                total += len(payload)
        if not lengths:
            raise DataError(f"The input for {split} holds no documents.")
        self.shard_lengths[split] = lengths
        for index in range(len(lengths)):
            name = f"{self._name}-{split}.tfrecord-{index:05d}-of-{len(lengths):05d}"
            self._shard_names[f"{self._scratch}/{split}.{index}"] = name
        sizes = {"numBytes": str(total), "shardLengths": [*map(str, lengths)]}
        self._splits.append({"name": split, "filepathTemplate": DEFAULT_TEMPLATE, **sizes})

    def finish(self, require_claim: Callable[[], None]) -> None:
        # A list of what is about to be written, by which the next writer tells a killed one's shards from a user's.
        listing = f"{self.folder}/{_UNFINISHED}"
        for name in storage.read_from(listing, 0).decode().split():
            storage.remove(f"{self.folder}/{name}")
        for file in storage.list_folder(self.folder).files:
            if re.fullmatch(r"\.[0-9a-f]{16}\.tmp", file.name):  # a shard on its way
                storage.remove(file.path)
        storage.write(listing, "\n".join(self._shard_names.values()).encode())
        meter = Meter("storing shards", sum(map(os.path.getsize, self._shard_names)))
        for written, name in self._shard_names.items():
            require_claim()
            with meter.piece(os.path.getsize(written)), storage.writing(f"{self.folder}/{name}") as target:
                shutil.move(written, target)
        features = {"pythonClassName": _DICTIONARY, "featuresDict": {"features": self._features}}
        info = {"name": self._name, "version": self._version, "fileFormat": "tfrecord", "splits": self._splits}
        info |= {"configName": self._config} if self._config else {}
        storage.write(f"{self.folder}/features.json", json.dumps(features, indent=2).encode())
        storage.write(f"{self.folder}/{METADATA_FILE}", json.dumps(info, indent=2).encode())
        storage.remove(listing)


def require_unwritten(root: str, name: str) -> None:
    parsed = _Name.parse(name)
    if storage.stat(f"{parsed.folder_in(root)}/{METADATA_FILE}"):
        raise DatasetExistsError(
            f"{parsed.folder_in(root)} already holds a dataset. Give a new version, like {parsed.dataset}:2.0.0."
        )


@contextlib.contextmanager
def writing_dataset(
    root: str, name: str, shard_bytes: int = SHARD_BYTES, *, wait: bool = False
) -> Iterator[DatasetWriter]:
    """A second writer of the same name is refused, or with `wait` finds the dataset there."""
    parsed = _Name.parse(name)
    folder = parsed.folder_in(root)
    with scratch_folder(root, folder, wait) as scratch, claimed(folder, wait) as require_claim:
        require_unwritten(root, name)
        writer = DatasetWriter(folder, parsed, scratch, shard_bytes)
        yield writer
        writer.finish(require_claim)
