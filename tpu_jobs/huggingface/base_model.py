"""The frozen model under a run's adapters. No checkpoint holds it, so the run names it by its content.

Imports no JAX.
"""

import logging
from collections.abc import Callable

from configs.run_config import RunConfig
from headrace import model_files, storage
from headrace.errors import HeadraceError, SettingsError
from headrace.meter import Meter
from headrace.run_folder import RunFolder, require_intact
from headrace.schema import Stored, fingerprint
from tpu_jobs.huggingface.adapters import ADAPTER_FILE, adapter_at
from tpu_jobs.huggingface.sources import run_at, split_checkpoint
from tpu_jobs.huggingface.weight_files import weight_files

log = logging.getLogger(__name__)

Checksum = Callable[[storage.File], str]


class Base(Stored):
    location: str
    """A Hugging Face folder or hub name, or one checkpoint of a run."""
    content: str


def _of_each(files: list[storage.File], checksum: Checksum) -> list[str]:
    meter = Meter("hashing the weights", sum(file.size for file in files))
    return [*map(meter.counting(checksum, lambda file: file.size), files)]


def model_content(location: str, checksum: Checksum = storage.checksum) -> str:
    """The same for a copy, and another for other weights."""
    if run := run_at(location):
        require_intact(run.checkpoint)
        items = {*storage.list_folder(run.checkpoint).folders} - {"optimizer", "progress"}
        files = [file for item in sorted(items) for file in storage.files_under(f"{run.checkpoint}/{item}")]
        names = (file.path.removeprefix(run.checkpoint) for file in files)
        own = fingerprint([*zip(names, _of_each(files, storage.checksum), strict=True)])
        return fingerprint(own, Base.load(run.folder.base).content) if run.record.architecture.lora_rank else own
    if adapter := adapter_at(location):
        file = model_files.find(location, ADAPTER_FILE)
        return fingerprint(file and checksum(file), model_content(adapter.base, checksum))
    return fingerprint(_of_each([*filter(None, map(storage.stat, weight_files(location)))], checksum))


def _named_by(folder: RunFolder) -> Base:
    """A run that is its base may have moved with it."""
    base = Base.load(folder.base)
    theirs, step = split_checkpoint(base.location)
    if step and step in folder.beside(theirs).checkpoint_steps() and step not in theirs.checkpoint_steps():
        return base.replace(location=folder.beside(theirs).checkpoint(step))
    return base


def _as_it_is(location: str) -> Base:
    run = run_at(location)
    location = run.checkpoint if run else location
    return Base(location=location, content=model_content(location))


def proven_base(folder: RunFolder) -> Base:
    base = _named_by(folder)
    fix = f"Restore it, or write the place of a copy into {folder.base}."
    try:
        found = model_content(base.location)
    except SettingsError as error:
        raise SettingsError(
            f"{folder.path} needs its base {base.location}, which cannot be read: {error} {fix}"
        ) from error
    if found != base.content:
        raise SettingsError(f"{base.location} is no longer the base that {folder.path} was trained on. {fix}")
    return base


def base_of(location: str) -> Base:
    """What adapters that start from this model stand on: its own base if it has adapters, and else itself."""
    if run := run_at(location):
        return proven_base(run.folder) if run.record.architecture.lora_rank else _as_it_is(location)
    adapter = adapter_at(location)
    return _as_it_is(adapter.base if adapter else location)


def is_base_of(folder: RunFolder, location: str) -> bool:
    """Whether it holds that run's base, wherever it lies now."""
    base = Base.load_if_present(folder.base)
    return bool(base and location and model_content(location) == base.content)


def base_to_go_on_with(config: RunConfig) -> Base:
    """For a run that has a checkpoint. Its settings may name a copy of its base."""
    folder, named = config.run_folder, config.model.starting_model
    try:
        return proven_base(folder)
    except SettingsError:
        if named == Base.load(folder.base).location or not is_base_of(folder, named):
            raise
        return _as_it_is(named)


def keep(base: Base, folder: RunFolder) -> None:
    """Names it in the run's folder, and keeps a checkpoint from being pruned."""
    base.save(folder.base)
    if run := run_at(base.location):
        try:
            run.folder.mark_as_base(run.step, folder)
        except (HeadraceError, OSError) as error:  # it may be somebody else's
            log.warning("%s", f"Do not remove {base.location}, which this run needs and cannot mark. {error}")


def base_to_load(config: RunConfig) -> str:
    """Where a job of these settings would read a base, as far as that is known without reading any model."""
    start = config.model.starting_model
    if start and not model_files.on_hub(start):
        if storage.stat(split_checkpoint(start)[0].base):
            return _named_by(split_checkpoint(start)[0]).location
        if adapter := adapter_at(start):
            return adapter.base
    return start if config.model.lora_rank else ""
