"""Which columns of a TFDS dataset hold token ids as raw bytes, by its features.json."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from headrace import storage
from headrace.datasets.manifest import RawIds
from headrace.limits import MAX_METADATA_BYTES

# What the file's three generations put between a feature's name and its description.
_WRAPPERS = {"featuresDict", "features", "content", "tensor", "jsonFeature", "json"}
_INTEGERS = {"bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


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
    file = storage.stat(f"{folder}/features.json")
    with contextlib.suppress(ValueError, RecursionError):  # then the columns are read as they are
        if file and file.size <= MAX_METADATA_BYTES:
            return tuple(_raw_tensors(json.loads(storage.read(file.path)), ()))
    return ()
