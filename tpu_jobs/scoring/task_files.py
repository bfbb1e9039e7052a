"""lm-eval's tasks, and a team's own beside them. Imports lm-eval only when one is used."""

import contextlib
import difflib
import importlib.metadata
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from headrace import storage
from headrace.errors import SettingsError, how_to_install
from headrace.storage.patterns import expand


def require_lm_eval() -> str:
    """Its version."""
    if not importlib.util.find_spec("lm_eval"):
        raise SettingsError(f"eval_tasks needs lm-eval. {how_to_install('eval')}")
    return importlib.metadata.version("lm-eval")


def _own_files(folder: str) -> list[storage.File]:
    files = [file for file in storage.files_under(folder) if "/__pycache__/" not in file.path] if folder else []
    if folder and not any(file.name.endswith(".yaml") for file in files):
        raise SettingsError(f"eval_task_path {folder} is not a folder with a task's .yaml file in it.")
    return files


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in _texts_in(each)]
    return [value] if isinstance(value, str) else []


def own_task_files(folder: str) -> list[storage.File]:
    """All that a team's tasks depend on here: the folder's files, and the data files that they name elsewhere."""
    files = _own_files(folder)
    for file in [each for each in files if each.name.endswith(".yaml")]:
        try:
            task = yaml.load(storage.read(file.path), yaml.BaseLoader)  # it knows no tags, so it runs no code
        except yaml.YAMLError as error:
            raise SettingsError(f"{file.path} cannot be read as YAML: {error}") from error
        for name in _texts_in(task.get("dataset_kwargs") if isinstance(task, dict) else None):
            files += expand(os.path.normpath(os.path.join(folder, name))).files if "://" not in folder + name else []
    return files


@contextlib.contextmanager
def loaded_tasks(names: Sequence[str], folder: str) -> Iterator[Any]:
    """Gives lm-eval's `TaskManager`. Meanwhile, relative paths start in the folder of a team's own tasks."""
    require_lm_eval()
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # lm-eval would fork, which JAX's threads do not survive
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # a local task opens no outside connection
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would say that PyTorch is missing
    from lm_eval.tasks import TaskManager

    files = _own_files(folder)
    with tempfile.TemporaryDirectory() as scratch:
        for file in () if storage.is_local(folder) else files:
            storage.write(scratch + file.path.removeprefix(folder), storage.read(file.path))
        local = folder if folder and storage.is_local(folder) else scratch
        manager = TaskManager(include_path=local, include_defaults=False)
        if not {*names} <= {*manager.all_tasks} or manager.all_groups:  # reading lm-eval's thousands takes a while
            manager = TaskManager(include_path=local)
        for name in names:
            if name not in manager.all_tasks:
                nearest = difflib.get_close_matches(name, manager.all_tasks, 1)
                hint = f"Did you mean {nearest[0]}?" if nearest else "Give the folder of your own as eval_task_path."
                raise SettingsError(f"lm-eval has no task {name!r}. {hint}")
        with contextlib.chdir(local):
            yield manager
