"""Writes weights as safetensors, a tensor at a time."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from headrace import storage
from headrace.meter import Meter, part_of_piece, share_listener
from tpu_jobs.exchange.weight_files import INDEX_FILE, ONLY_FILE
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.weight_specs import WeightSpec, weight_specs
from tpu_jobs.model.weights import Weights

FILE_BYTES = 5_000_000_000
_SHARE_BEFORE_UPLOAD = 0.3  # of the time that a file takes on its way into a bucket


class _Tensor(NamedTuple):
    weight: str
    spec: WeightSpec
    layer: int

    @property
    def name(self) -> str:
        return self.spec.huggingface_tensors[self.layer]

    @property
    def sizes(self) -> tuple[int, ...]:
        sizes = self.spec.sizes[self.spec.is_stacked :]
        return sizes[::-1] if self.spec.transposed else sizes

    @property
    def size(self) -> int:
        return 4 * math.prod(self.sizes)

    def values(self, weights: Weights) -> Any:
        values = np.asarray(weights[self.weight][self.layer] if self.spec.is_stacked else weights[self.weight])
        return np.ascontiguousarray(values.T if self.spec.transposed else values, "<f4")


def _by_file(shape: Architecture) -> tuple[list[list[_Tensor]], int]:
    """Each file's tensors, and the bytes of all."""
    files: list[list[_Tensor]] = []
    in_last = total = 0
    for name, spec in weight_specs(shape).items():
        for tensor in (_Tensor(name, spec, layer) for layer in range(len(spec.huggingface_tensors))):
            if not files or in_last + tensor.size > FILE_BYTES:
                files.append([])
                in_last = 0
            files[-1].append(tensor)
            in_last, total = in_last + tensor.size, total + tensor.size
    return files, total


def _header(tensors: list[_Tensor]) -> bytes:
    """Its length, and then JSON that is padded so that the numbers are aligned."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for each in tensors:
        entries[each.name] = {"dtype": "F32", "shape": each.sizes, "data_offsets": [start, start := start + each.size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_file(path: str, tensors: list[_Tensor], weights: Weights) -> None:
    """The library's writer wants all tensors in memory at once, and says nothing until it is done."""
    tensors = sorted(tensors, key=lambda each: each.name)
    size, share = sum(each.size for each in tensors), _SHARE_BEFORE_UPLOAD if storage.in_bucket(path) else 1
    note = share_listener()
    with part_of_piece(share, 1), storage.writing(path) as scratch, open(scratch, "wb") as out:
        out.write(_header(tensors))
        for each in tensors:
            out.write(each.values(weights).data)
            note(share * out.tell() / size)


def write_weights(weights: Weights, shape: Architecture, target: str) -> list[str]:
    """Returns the names written."""
    (files, total), weight_map = _by_file(shape), dict[str, str]()
    names = [f"model-{number:05d}-of-{len(files):05d}.safetensors" for number in range(1, len(files) + 1)]
    names, meter = names if len(files) > 1 else [ONLY_FILE], Meter("writing", total)
    for file, tensors in zip(names, files, strict=True):
        with meter.piece(sum(each.size for each in tensors)):
            _write_file(f"{target}/{file}", tensors, weights)
        weight_map |= {each.name: file for each in tensors}
    if len(files) == 1:
        return names
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    storage.write(f"{target}/{INDEX_FILE}", json.dumps(index, indent=2).encode())
    return [*names, INDEX_FILE]
