"""A Hugging Face model's safetensors files, read and written a tensor at a time, on disk or in a bucket.

It imports no JAX, since a model's shape is read before any job starts.
"""

import functools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace import model_files, storage
from headrace.errors import SettingsError, TransientError, listed
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.weight_specs import base_specs, huggingface_sizes

INDEX_FILE, ONLY_FILE = "model.safetensors.index.json", "model.safetensors"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_READ_BYTES, _LARGEST_HEADER = 64 << 20, 100 << 20
_FIX = "Download or save the model again."
# What JSON of the wrong form raises in the code that reads it.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
FILE_BYTES = 5_000_000_000


def _numpy_type(name: str) -> np.dtype[Any]:
    import ml_dtypes  # which takes as long as all else that a command imports

    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Tensor(NamedTuple):
    file: storage.File
    name: str
    kind: str
    shape: tuple[int, ...]
    start: int

    def read(self, rows: range | None = None) -> npt.NDArray[np.floating]:
        if self.kind not in _TYPES:
            raise SettingsError(f"In {self.file.path}, {self.name} is {self.kind}. Quantized weights cannot be read.")
        rows = range(self.shape[0]) if rows is None else rows
        values = np.empty((len(rows), *self.shape[1:]), _numpy_type(_TYPES[self.kind]))
        content, read = values.reshape(-1).view(np.uint8), storage.range_reader(self.file)
        start = self.start + rows.start * math.prod(self.shape[1:]) * values.itemsize
        for at in range(0, len(content), _READ_BYTES):
            part = content[at : at + _READ_BYTES]
            part[:] = np.frombuffer(read(start + at, len(part)), np.uint8)
        return values


def _file_names(location: str) -> dict[str, str]:
    """By tensor, if the model is in several files."""
    if (index := model_files.read(location, INDEX_FILE)) is None:
        return {}
    try:
        names: dict[str, str] = json.loads(index)["weight_map"]
        for name in names.values():
            if name.startswith("/") or ".." in name.split("/") or not name.isprintable():
                raise ValueError(f"{name[:200]!r} is no file in the model's folder")
    except MALFORMED as error:
        raise SettingsError(f"{location}/{INDEX_FILE} is damaged: {error}. {_FIX}") from error
    return names


def _only_file(location: str) -> storage.File | None:
    try:
        return model_files.find(location, ONLY_FILE)
    except TransientError:
        if _file_names(location):  # the cache holds the model in several files
            return None
        raise


def _part(location: str, name: str) -> storage.File:
    if file := model_files.find(location, name):
        return file
    hint = model_files.offline_hint(location) or " Headrace reads weights in safetensors format only."
    raise SettingsError(f"{location} has no {name}.{hint}")


def weight_files(location: str) -> list[str]:
    if whole := _only_file(location):
        return [whole.path]
    return [_part(location, name).path for name in sorted({*_file_names(location).values()} or {ONLY_FILE})]


def _size_of(name: str, entry: dict[str, Any]) -> int:
    """In bytes. The header says it twice: by the offsets, and by the type and shape."""
    start, stop = entry["data_offsets"]
    if not all(type(each) is int and each >= 0 for each in (start, stop - start, *entry["shape"])):
        raise ValueError(f"{name} has a shape or offsets that are no counts")
    kind, size = _TYPES.get(entry["dtype"]), int(stop - start)
    if kind and size != math.prod(entry["shape"]) * _numpy_type(kind).itemsize:
        raise ValueError(f"{name} has {size:,} bytes, which do not fit its type {entry['dtype']} and its shape")
    return size


def tensors_in(file: storage.File) -> dict[str, Tensor]:
    """The library can only map a local file, so the header is read and checked here: its length, and then JSON."""
    read, tensors = storage.range_reader(file), {}
    try:
        size = int.from_bytes(read(0, 8), "little")
        if size > min(file.size - 8, _LARGEST_HEADER):
            raise ValueError("it has no header")
        entries, end = json.loads(read(8, size)), 8 + size
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            if 8 + size + entry["data_offsets"][0] != end:
                raise ValueError(f"{name} does not start where the tensor before it ends")
            tensors[name] = Tensor(file, name, entry["dtype"], tuple(entry["shape"]), end)
            end += _size_of(name, entry)
        if end != file.size:
            raise ValueError(f"it has {file.size:,} bytes, and its header describes {end:,}")
    except MALFORMED as error:
        raise SettingsError(f"{file.path} is cut off or damaged: {error}. {_FIX}") from error
    return tensors


def tensors_of(location: str) -> dict[str, Tensor]:
    if whole := _only_file(location):
        return tensors_in(whole)
    names, tensors = _file_names(location), {}
    for file_name in sorted({*names.values()} or {ONLY_FILE}):
        for name, tensor in tensors_in(_part(location, file_name)).items():
            if names.get(name, file_name) == file_name:  # of two copies, the index says which counts
                tensors[name] = tensor
    return tensors


def checked_tensors(location: str, shape: Architecture) -> dict[str, Tensor]:
    """The files must hold the model that config.json describes, and no larger one."""
    tensors = tensors_of(location)
    wanted = huggingface_sizes(base_specs(shape))
    if shape.logits_via_embedding and _has_other_head(tensors):
        raise SettingsError(f"{location} has an output layer of its own, but was taken for tied. Start the run anew.")
    if shape.logits_via_embedding and _HEAD in tensors:  # of two that are tied, a file may hold either
        tensors.setdefault(_EMBEDDING, tensors.pop(_HEAD))
    for name, sizes in wanted.items():
        if name not in tensors:
            raise SettingsError(f"{location} lacks the tensor {name}.")
        if tensors[name].shape != sizes:
            raise SettingsError(f"In {location}, {name} does not have the shape that config.json implies.")
    # Older files hold RoPE's frequencies, which follow from the config. Other heads, such as a critic's, may stay.
    own = {name for name in tensors if name.startswith(("model.", "lm_head.")) and "rotary_emb" not in name}
    if unused := sorted(own - wanted.keys()):
        raise SettingsError(
            f"{location} has weights that config.json leaves no place for: {listed(unused, 3)}. "
            "Correct the config, or save the model without them."
        )
    return tensors


def has_weights_at_hand(location: str) -> bool:
    """So that checking them costs no download."""
    files = [] if model_files.on_hub(location) else storage.list_folder(location).files
    return any(file.name.endswith(".safetensors") for file in files)


@functools.cache
def _differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.shape:
        return True
    count, step = first.shape[0], 4096
    parts = (range(start, min(start + step, count)) for start in range(0, count, step))
    return any((first.read(rows) != second.read(rows)).any() for rows in parts)


def has_head_of_its_own(location: str) -> bool:
    """Whatever the config says of tying, transformers keeps an output layer that differs from the embedding."""
    try:
        if not _only_file(location) and _HEAD not in _file_names(location):
            return False
    except TransientError:  # a shape is known without the hub; loading the weights asks again
        return False
    return _has_other_head(tensors_of(location))


def _has_other_head(tensors: dict[str, Tensor]) -> bool:
    return _HEAD in tensors and _EMBEDDING in tensors and _differ(tensors[_EMBEDDING], tensors[_HEAD])


# A tensor's values, by its name and in the layout of Hugging Face's files.
Tensors = Callable[[str], npt.NDArray[np.float32]]
Sizes = dict[str, tuple[int, ...]]


def _header(sizes: Sizes, dtype: str) -> tuple[bytes, dict[str, int]]:
    """Its length, and then JSON that is padded so that the numbers are aligned. With where each tensor starts."""
    kind = next(name for name, each in _TYPES.items() if each == dtype)
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in sorted(sizes):
        stop = start + math.prod(sizes[name]) * _numpy_type(dtype).itemsize
        entries[name] = {"dtype": kind, "shape": sizes[name], "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    starts = {name: 8 + len(text) + entries[name]["data_offsets"][0] for name in sizes}
    return len(text).to_bytes(8, "little") + text, starts


def write_tensors(path: str, sizes: Sizes, tensors: Tensors, dtype: str) -> None:
    """Into a local file. The library's writer wants all tensors in memory at once."""
    header, starts = _header(sizes, dtype)
    with open(path, "wb") as out:
        out.write(header)
        for name in sizes:
            out.seek(starts[name])
            out.write(np.ascontiguousarray(tensors(name), dtype).view(np.uint8).data)


def write_model(folder: str, sizes: Sizes, tensors: Tensors, dtype: str) -> None:
    """In one file, or in several with an index."""
    files: list[Sizes] = []
    in_last = total = 0
    for name in sizes:
        size = math.prod(sizes[name]) * _numpy_type(dtype).itemsize
        if not files or in_last + size > FILE_BYTES:
            files.append({})
            in_last = 0
        files[-1][name] = sizes[name]
        in_last, total = in_last + size, total + size
    if len(files) == 1:
        write_tensors(f"{folder}/{ONLY_FILE}", sizes, tensors, dtype)
        return
    weight_map: dict[str, str] = {}
    for number, own in enumerate(files, 1):
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors"
        write_tensors(f"{folder}/{file}", own, tensors, dtype)
        weight_map |= dict.fromkeys(own, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    storage.write(f"{folder}/{INDEX_FILE}", json.dumps(index, indent=2).encode())
