"""Writes a run's model for a server. It is made in a hidden folder, read back and scored, and only then published."""

import contextlib
import functools
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from configs.retraining import ExportFormat
from headrace import storage
from headrace.errors import HeadraceError, SettingsError, listed, option
from headrace.meter import Meter
from tpu_jobs.exporting import GGUF_FILE, HIDDEN_PREFIX, LAST_FILE
from tpu_jobs.exporting.self_check import Difference, difference, logits_of, rows_to_score
from tpu_jobs.exporting.small_files import ExportFiles, as_json
from tpu_jobs.exporting.stored_tensors import Values, merged, own_tensors, places_of, with_base
from tpu_jobs.huggingface.adapters import ADAPTER_CONFIG, ADAPTER_FILE, PEFT_PREFIX, adapter_config
from tpu_jobs.huggingface.base_model import base_of, proven_base
from tpu_jobs.huggingface.sources import SavedRun, read_architecture
from tpu_jobs.huggingface.weight_files import ONLY_FILE, Sizes, Tensors, write_model, write_tensors
from tpu_jobs.llama_cpp import gguf_file
from tpu_jobs.llama_cpp.modelfile import modelfile
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.rounding import dithered
from tpu_jobs.model.weight_specs import adapter_specs, base_specs, huggingface_sizes

log = logging.getLogger(__name__)

_MODELFILE = "Modelfile"
_FLOATS = ("float32", "bfloat16", "float16")
_EXACT, _ROUNDED = Difference(1e-4, 1e-3), Difference(0.05, 0.15)  # the most that an export may differ from its run
_MOST_UNDONE = 0.1  # of the divergence that training has made

_dithered = jax.jit(dithered, static_argnums=1)


class Exported(NamedTuple):
    path: str
    format: ExportFormat
    dtype: str
    files: list[str]
    divergence: float  # from the run, in nats a token


def _rounded(tensors: Tensors, shape: Architecture, dtype: str) -> Tensors:
    """As a tuning in bfloat16 rounds them in each step, so such an export is the very model that was trained."""
    places = places_of(shape)

    def read(tensor: str) -> Values:
        (_, spec, layer), values = places[tensor], tensors(tensor)
        if dtype == "float16" and np.abs(values).max() > np.finfo(np.float16).max:
            raise SettingsError(f"{tensor} holds a value that overflows float16. Use {option('dtype')} bfloat16.")
        if not spec.is_matrix:
            return values
        ours = values.T if spec.transposed else values
        ours = np.asarray(_dithered(ours[None] if spec.is_stacked else ours, dtype, layer)).reshape(ours.shape)
        return ours.T if spec.transposed else ours

    return read if dtype in ("bfloat16", "float16") else tensors


def _metered(tensors: Tensors, sizes: Sizes, dtype: str) -> Tensors:
    size = np.dtype(dtype).itemsize if dtype in _FLOATS else 1
    meter = Meter("writing", size * sum(map(math.prod, sizes.values())))
    return meter.counting(tensors, lambda name: size * math.prod(sizes[name]))


class _Exporter:
    def __init__(self, run: SavedRun, format: ExportFormat) -> None:
        self._run, self._format, self._shape = run, format, run.record.architecture
        self._files = ExportFiles(run)
        self._base = proven_base(run.folder).location if self._shape.lora_rank else ""
        self._tensors = self._with_base(own_tensors(run.checkpoint, self._shape))
        self._rows = rows_to_score(self._shape, self._files.tokenizer, self._files.is_for_chat)

    def _with_base(self, tensors: Tensors) -> Tensors:
        return with_base(tensors, own_tensors(self._base, self._shape)) if self._base else tensors

    def _whole(self, dtype: str) -> Tensors:
        return _rounded(merged(self._tensors, self._shape), self._shape, dtype)

    @functools.cached_property
    def _logits(self) -> Values:
        logits = logits_of(self._shape, self._tensors, self._rows, "scoring the run")
        if not np.isfinite(logits).all():
            raise HeadraceError(f"{self._run.checkpoint} gives scores that are not finite. Export an earlier one.")
        return logits

    def _difference(self, shape: Architecture, tensors: Tensors, step: str) -> Difference:
        return difference(self._logits, logits_of(shape, tensors, self._rows, step))

    def _change_by_training(self) -> float:
        """Of adapters, from their base."""
        settings = self._run.record.settings
        start = self._base or settings["load_full_state_path"] or settings["load_parameters_path"]
        shape = read_architecture(start)
        tensors = own_tensors(start, shape)
        if shape.lora_rank:
            tensors = with_base(tensors, own_tensors(base_of(start).location, shape))
        return self._difference(shape, tensors, "scoring its start").divergence

    def default_dtype(self) -> str:
        own = self._files.own_dtype
        if self._format != "safetensors" or own == "float32":
            return "float16" if self._format == "gguf" else "float32"
        try:
            change = self._change_by_training()
        except HeadraceError as error:
            log.warning("%s", f"The export is in float32, since what {own} would undo cannot be measured. {error}")
            return "float32"
        error_of_own = self._difference(self._shape.without_adapters, self._whole(own), f"trying {own}").divergence
        if error_of_own <= min(_MOST_UNDONE * change, _ROUNDED.divergence / 2) + 1e-9:
            return own
        log.warning(
            f"The export is in float32. Training moved the model by {change:.2g} nats a token, and rounding it to "
            f"{own} would move it by {error_of_own:.2g}. {option('dtype')} {own} rounds it anyway."
        )
        return "float32"

    def _write_safetensors(self, folder: str, dtype: str) -> tuple[Architecture, Tensors]:
        sizes = huggingface_sizes(base_specs(self._shape))
        _write_all(folder, self._files.for_weights_in(dtype))
        write_model(folder, sizes, _metered(self._whole(dtype), sizes, dtype), dtype)
        shape = read_architecture(folder)
        return shape, own_tensors(folder, shape)

    def _write_adapter(self, folder: str, dtype: str) -> tuple[Architecture, Tensors]:
        files = {name: content for name, content in self._files.for_weights_in(dtype).items() if name != "config.json"}
        _write_all(folder, files | {ADAPTER_CONFIG: as_json(adapter_config(self._shape, self._base))})
        sizes = huggingface_sizes(adapter_specs(self._shape))
        tensors = _metered(_rounded(self._tensors, self._shape, dtype), sizes, dtype)
        prefixed = {PEFT_PREFIX + name: each for name, each in sizes.items()}
        write_tensors(f"{folder}/{ADAPTER_FILE}", prefixed, lambda name: tensors(name.removeprefix(PEFT_PREFIX)), dtype)
        shape = read_architecture(folder)
        return shape, self._with_base(own_tensors(folder, shape))

    def _write_gguf(self, folder: str, dtype: str) -> tuple[Architecture, Tensors]:
        if not self._files.tokenizer:
            raise SettingsError("A GGUF file needs a tokenizer, and this run trained on token ids without one.")
        name, shape = self._run.folder.path.rpartition("/")[2], self._shape.without_adapters
        model = gguf_file.Described(name, shape, self._files.tokenizer, self._files.for_weights_in("float32"))
        gguf_file.require_writable(model, dtype)
        _write_all(folder, {_MODELFILE: modelfile(model, GGUF_FILE).encode()})
        tensors = _metered(self._whole(dtype), huggingface_sizes(base_specs(shape)), dtype)
        gguf_file.write_gguf(f"{folder}/{GGUF_FILE}", model, tensors, dtype)
        return shape, gguf_file.read_gguf(f"{folder}/{GGUF_FILE}", shape)

    def write_and_check(self, folder: str, dtype: str) -> Difference:
        writers = {"safetensors": self._write_safetensors, "adapter": self._write_adapter, "gguf": self._write_gguf}
        found = self._difference(*writers[self._format](folder, dtype), "checking the export")
        most = _EXACT if dtype == "float32" else _ROUNDED
        if not (found.divergence <= most.divergence and found.logit_error <= most.logit_error):
            raise HeadraceError(
                f"Read back, the export differs from the run by {found.divergence:.2g} nats a token and "
                f"{found.logit_error:.1%} in its logits, so it was not published."
                + ("" if dtype == "float32" else f" Take a wider {option('dtype')} than {dtype}.")
            )
        return found


def _write_all(folder: str, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content)


@contextlib.contextmanager
def _hidden_folder(target: str) -> Iterator[str]:
    """On the target's own file system if it is on disk, so that publishing moves the files."""
    near = next((each for each in (target, *storage.parents(target)) if os.path.isdir(each)), "/")
    parent = near if storage.is_local(target) else tempfile.gettempdir()
    with storage.named_if_full(parent), tempfile.TemporaryDirectory(prefix=HIDDEN_PREFIX, dir=parent) as folder:
        yield folder


def _require_possible(run: SavedRun, target: str, format: ExportFormat, dtype: str | None) -> None:
    if format == "adapter" and not run.record.architecture.lora_rank:
        raise SettingsError(f"{run.folder.path} has no adapter, since it was trained without lora_rank.")
    offered = [*(gguf_file.DTYPES if format == "gguf" else _FLOATS)]
    if dtype and dtype not in offered:
        raise SettingsError(f"{option('format')} {format} takes {option('dtype')} {listed(offered)}, and not {dtype}.")
    if storage.stat(target):
        raise SettingsError(f"{target} is a file. {option('to')} names a folder.")
    if any(storage.stat(f"{target}/{name}") for name in LAST_FILE.values()):
        raise SettingsError(f"{target} already holds a model. Remove it, or export to another folder.")


def _publish(folder: str, target: str, last: str) -> list[str]:
    sizes = {file.path.removeprefix(f"{folder}/"): file.size for file in storage.files_under(folder)}
    if last == "config.json" and ONLY_FILE not in sizes and storage.stat(f"{target}/{ONLY_FILE}"):
        raise SettingsError(f"{target} holds a {ONLY_FILE}, which transformers would prefer. Remove it.")
    meter, names = Meter("publishing", sum(sizes.values())), sorted(sizes, key=last.__eq__)
    for name in names:
        with meter.piece(sizes[name]):
            storage.publish(f"{folder}/{name}", f"{target}/{name}")
    return names


def export(
    run: SavedRun, target: str, card: str, format: ExportFormat = "safetensors", dtype: str | None = None
) -> Exported:
    target = storage.absolute(target)
    _require_possible(run, target, format, dtype)
    with _hidden_folder(target) as folder:
        exporter = _Exporter(run, format)
        dtype = dtype or exporter.default_dtype()
        found = exporter.write_and_check(folder, dtype)
        has_a_readme = storage.read_from(f"{target}/README.md", 0) not in (b"", card.encode())
        _write_all(folder, {"MODEL_CARD.md" if has_a_readme else "README.md": card.encode()})
        return Exported(target, format, dtype, _publish(folder, target, LAST_FILE[format]), found.divergence)
