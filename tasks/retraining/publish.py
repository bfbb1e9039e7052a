"""Keeps `publish_to` in step with the registry: the champion is exported there, and `current` names it.

It looks at what is there and does what is missing, so whatever a kill or a fault has left, the next call makes up for.
"""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, get_args

from configs.retraining import ExportFormat
from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError, SettingsError, TransientError, how_to_install, in_words
from headrace.registry import Candidate, Records, Registry, now
from headrace.schema import DamagedFileError, Stored
from tasks.reports.description import Description
from tasks.runners.stage import stage
from tasks.stages.export import export_model
from tasks.starting.ownership import owning
from tpu_jobs.exporting import HIDDEN_PREFIX, LAST_FILE
from tpu_jobs.watching.attempts import Cancelled

log = logging.getLogger(__name__)

NOT_PUBLISHED = "The champion is not published, so servers keep the model that they have. The next night tries again."


class Target(Stored):
    """The registry keeps the last that a night had, so that a rollback need not be told."""

    folder: str
    format: ExportFormat

    def path_of(self, candidate: Candidate) -> str:
        return f"{self.folder}/{candidate.run_name}-{candidate.step}-{self.format}"

    @property
    def link(self) -> str:
        return f"{self.folder}/current"

    @property
    def pointer(self) -> str:
        return f"{self.folder}/current.json"


class Current(Stored):
    """`current.json`."""

    model_name: str
    run_name: str
    step: int
    format: ExportFormat
    path: str
    published_at: str


class Publication(NamedTuple):
    path: str | None = None
    news: dict[str, Any] | None = None  # if `current` has changed
    problem: str = ""

    def require_done(self) -> None:
        if self.problem:
            raise HeadraceError(self.problem)


def _target_of(config: RunConfig) -> Target | None:
    options = config.retraining
    return Target(folder=options.publish_to, format=options.publish_format) if options.publish_to else None


def _current(target: Target) -> Current | None:
    with contextlib.suppress(DamagedFileError):
        return Current.load_if_present(target.pointer)
    return None


def _require_free(registry: Registry, target: Target) -> None:
    current = _current(target)
    if current and current.model_name != registry.model_name:
        raise SettingsError(f"{target.folder} serves the model {current.model_name}. Give each its own publish_to.")
    if storage.is_local(target.folder) and os.path.exists(target.link) and not os.path.islink(target.link):
        raise SettingsError(f"{target.link} is in the way of the link to the champion. Move it.")


def target_of_night(registry: Registry, config: RunConfig) -> Target | None:
    """Refuses what could never be published, before anything is trained."""
    target = _target_of(config)
    if target and target.format == "adapter" and not config.model.lora_rank:
        raise SettingsError("publish_format=adapter needs lora_rank.")
    if target and target.format == "gguf" and not importlib.util.find_spec("gguf"):
        raise SettingsError(f"publish_format=gguf needs the gguf package. {how_to_install('gguf')}")
    if target:
        with contextlib.suppress(TransientError, OSError):  # it may be back by the night's end
            _require_free(registry, target)
    return target


def remember(registry: Registry, target: Target | None) -> None:
    if target and storage.read_from(registry.publishing, 0) != target.model_dump_json(indent=1).encode():
        target.save(registry.publishing)


def target_after_a_change(registry: Registry, config: RunConfig) -> Target | None:
    given, last = _target_of(config), Target.load_if_present(registry.publishing)
    names_only_the_folder = "publish_format" not in config.retraining.model_fields_set
    return last if not given or (last and last.folder == given.folder and names_only_the_folder) else given


def _is_whole(target: Target, champion: Candidate) -> bool:
    return storage.stat(f"{target.path_of(champion)}/{LAST_FILE[target.format]}") is not None


def _is_current(target: Target, champion: Candidate) -> bool:
    path, current = target.path_of(champion), _current(target)
    is_linked = not storage.is_local(path) or os.path.realpath(target.link) == os.path.realpath(path)
    return bool(current and current.path == path and is_linked and _is_whole(target, champion))


def _export(registry: Registry, target: Target, champion: Candidate) -> None:
    if storage.is_local(target.folder):
        os.makedirs(target.folder, exist_ok=True)
    hidden = (name for name in storage.list_folder(target.folder).folders if name.startswith(HIDDEN_PREFIX))
    for left_by_a_kill in (target.path_of(champion), *(f"{target.folder}/{name}" for name in hidden)):
        storage.remove(left_by_a_kill)
    export_model.function(registry.checkpoint(champion), target.path_of(champion), target.format)


def _switch(registry: Registry, target: Target, champion: Candidate) -> Current:
    path = target.path_of(champion)
    if storage.is_local(path):
        scratch = f"{target.folder}/.current"
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)
        os.symlink(os.path.basename(path), scratch)  # relative, so that it holds inside a container too
        os.replace(scratch, target.link)
    which: dict[str, Any] = {"model_name": registry.model_name, "run_name": champion.run_name, "step": champion.step}
    current = Current(**which, format=target.format, path=path, published_at=now())
    current.save(target.pointer)
    return current


def publishing_alone(registry: Registry) -> contextlib.AbstractContextManager[object]:
    return owning(f"{registry.folder}/publishing")


@stage("publish")
def _publish(registry: Registry, target: Target) -> tuple[Current, Description]:
    with publishing_alone(registry):
        _require_free(registry, target)
        current = None
        while True:  # somebody may roll back meanwhile
            champion = registry.read().champion
            assert champion is not None
            if current and current.path == target.path_of(champion):
                break
            if _is_whole(target, champion):
                current = _switch(registry, target, champion)
            else:
                _export(registry, target, champion)
    return current, Description(f"{champion.run_name} is current, as {current.path}", {"path": current.path})


def publish_champion(registry: Registry, target: Target | None) -> Publication:
    """A fault is returned, since it must not undo a promotion."""
    try:
        champion = registry.read().champion if target else None
        if not target or not champion:
            return Publication()
        if _is_current(target, champion):
            return Publication(target.path_of(champion))
        current = _publish(registry, target)
    except Cancelled:
        raise
    except Exception as error:  # such as a device that has no memory for the export's check
        return Publication(problem=f"{NOT_PUBLISHED} {in_words(error) or error}")
    return Publication(current.path, current.model_dump(exclude={"format_version"}))


def old_publications(registry: Registry, config: RunConfig) -> Iterator[str]:
    """All but the latest `keep_runs`, the one that is current, and those of the champion and the one before it."""
    target, keep = target_after_a_change(registry, config), config.retraining.keep_runs
    if not target or not keep:
        return
    records = registry.read()
    there = {f"{target.folder}/{name}" for name in storage.list_folder(target.folder).folders}
    formats = [target.replace(format=each) for each in get_args(ExportFormat)]
    own = [each.path_of(candidate) for candidate in records.candidates for each in formats]
    needed = {target.path_of(each) for each in records.candidates if each.id in records.promotions[-2:]}
    needed |= {current.path} if (current := _current(target)) else set()
    served = os.path.basename(os.path.realpath(target.link)) if storage.is_local(target.folder) else ""
    older = [path for path in own if path in there][:-keep]
    yield from (path for path in older if path not in needed and os.path.basename(path) != served)


def _targets(registry: Registry, config: RunConfig) -> list[Target]:
    return [*filter(None, dict.fromkeys([_target_of(config), Target.load_if_present(registry.publishing)]))]


def withdrawn_publications(registry: Registry, config: RunConfig, records: Records) -> Iterator[str]:
    """With what an export that was killed has left, which may be of one of them."""
    starts = (HIDDEN_PREFIX, *(f"{x.run_name}-{x.step}-" for x in records.candidates if x.decision == "withdrawn"))
    for folder in {each.folder for each in _targets(registry, config)}:
        yield from (f"{folder}/{name}" for name in storage.list_folder(folder).folders if name.startswith(starts))


def unpublish(registry: Registry, config: RunConfig, paths: Collection[str]) -> None:
    """Where `current` still names one of these, as no other model could take its place."""
    for target in _targets(registry, config):
        is_linked = storage.is_local(target.folder) and os.path.islink(target.link)
        if is_linked and f"{target.folder}/{os.readlink(target.link)}" in paths:
            os.unlink(target.link)
        if (current := _current(target)) and current.path in paths:
            storage.remove(target.pointer)
