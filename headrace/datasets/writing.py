"""Writes records as a TFDS dataset that tensorflow-datasets opens too."""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from headrace import storage
from headrace.datasets.file_names import METADATA_FILE
from headrace.datasets.tfds_folder import DEFAULT_TEMPLATE
from headrace.errors import DataError, SettingsError
from headrace.formats.examples import serialize
from headrace.formats.frames import frame
from headrace.limits import MAX_RECORD_BYTES

Record = Mapping[str, bytes | list[int]]

SHARD_BYTES = 256 << 20
_NAME = re.compile(r"(?P<name>[A-Za-z]\w*)(/(?P<config>\w[\w.-]*))?(:(?P<version>\d+\.\d+\.\d+))?", re.ASCII)
_FEATURES = "tensorflow_datasets.core.features"
_DICTIONARY = f"{_FEATURES}.features_dict.FeaturesDict"
_TEXT = {"pythonClassName": f"{_FEATURES}.text_feature.Text", "text": {}}
_TOKEN_IDS = {
    "pythonClassName": f"{_FEATURES}.tensor_feature.Tensor",
    "tensor": {"dtype": "int64", "encoding": "none", "shape": {"dimensions": ["-1"]}},
}


class DatasetWriter:
    """Collects splits in a scratch folder. Nothing appears under `root` until `finish`, and the metadata last."""

    def __init__(self, root: str, name: str, scratch: str, shard_bytes: int) -> None:
        if not (match := _NAME.fullmatch(name.strip())):
            raise SettingsError(
                f"{name!r} is no TFDS name. Use letters, digits and underscores, as name[/config][:1.0.0]."
            )
        self._name, self._config, self._version = match["name"], match["config"], match["version"] or "1.0.0"
        self.folder = "/".join(filter(None, (root, self._name, self._config, self._version)))
        if storage.stat(f"{self.folder}/{METADATA_FILE}"):
            raise SettingsError(f"{self.folder} already holds a dataset. Give a new version, like {self._name}:2.0.0.")
        self._scratch, self._shard_bytes = scratch, shard_bytes
        self._features: dict[str, object] = {}
        self._bytes: dict[str, int] = {}
        self.shard_lengths: dict[str, list[int]] = {}

    def add_split(self, split: str, records: Iterable[Record]) -> None:
        if split == "all" or not re.fullmatch(r"\w[\w-]*", split, re.ASCII):
            raise SettingsError(f"{split!r} cannot name a split. Use letters, digits, underscores and hyphens.")
        lengths: list[int] = []
        total, out = 0, None
        with contextlib.ExitStack() as current:
            for record in records:
                self._features = self._features or {
                    name: _TEXT if isinstance(value, bytes) else _TOKEN_IDS for name, value in record.items()
                }
                if len(payload := serialize(record)) > MAX_RECORD_BYTES:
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
        self.shard_lengths[split], self._bytes[split] = lengths, total

    def finish(self) -> None:
        splits = []
        for split, lengths in self.shard_lengths.items():
            for index in range(len(lengths)):
                name = f"{self._name}-{split}.tfrecord-{index:05d}-of-{len(lengths):05d}"
                with storage.writing(f"{self.folder}/{name}") as target:
                    shutil.move(f"{self._scratch}/{split}.{index}", target)
            sizes = {"numBytes": str(self._bytes[split]), "shardLengths": [*map(str, lengths)]}
            splits.append({"name": split, "filepathTemplate": DEFAULT_TEMPLATE, **sizes})
        features = {"pythonClassName": _DICTIONARY, "featuresDict": {"features": self._features}}
        info = {"name": self._name, "version": self._version, "fileFormat": "tfrecord", "splits": splits}
        info |= {"configName": self._config} if self._config else {}
        storage.write(f"{self.folder}/features.json", json.dumps(features, indent=2).encode())
        storage.write(f"{self.folder}/{METADATA_FILE}", json.dumps(info, indent=2).encode())


@contextlib.contextmanager
def writing_dataset(root: str, name: str, shard_bytes: int = SHARD_BYTES) -> Iterator[DatasetWriter]:
    # Beside the target where possible, so that finishing is a rename.
    existing = (each for each in (Path(root), *Path(root).parents) if each.exists())
    beside = None if storage.in_bucket(root) else next(existing)
    with tempfile.TemporaryDirectory(prefix=".incomplete", dir=beside) as scratch:
        writer = DatasetWriter(root, name, scratch, shard_bytes)
        yield writer
        writer.finish()
