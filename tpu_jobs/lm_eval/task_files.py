"""lm-eval's tasks, a team's own beside them, and how a model is asked. Imports lm-eval only when one is used."""

import contextlib
import difflib
import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from configs.run_config import RunConfig
from headrace import storage
from headrace.chat.encoder import ChatEncoder
from headrace.errors import HeadraceError, SettingsError, how_to_install
from headrace.schema import fingerprint
from headrace.storage.patterns import expand
from headrace.tokenizers.tokenizer import Tokenizer, chat_of
from tpu_jobs.huggingface.origin import context_length
from tpu_jobs.huggingface.sources import is_trained_on_conversations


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


def files_key(folder: str) -> str:
    return fingerprint(require_lm_eval(), [(file.name, storage.checksum(file)) for file in own_task_files(folder)])


def require_template_for_tasks(tokenizer: Tokenizer) -> None:
    if not chat_of(tokenizer).template:
        raise SettingsError(
            "apply_chat_template=true needs a template, which this model lacks. Give chat_template_path."
        )
    ChatEncoder(tokenizer)  # for its refusals


def as_tasks_see_it(config: RunConfig, tokenizer: Tokenizer) -> RunConfig:
    """Fills in how the model at `load_parameters_path` is asked."""
    options, location = config.training, config.model.load_parameters_path
    applies = options.apply_chat_template
    if applies is None:
        applies = is_trained_on_conversations(location)
    if applies:
        require_template_for_tasks(tokenizer)
    return config.replace(
        apply_chat_template=applies, eval_task_length=options.eval_task_length or context_length(location)
    )


def task_keys(config: RunConfig) -> dict[str, str]:
    """For settings that `as_tasks_see_it` has filled in."""
    options = config.training
    asked = files_key(options.eval_task_path), options.apply_chat_template, options.eval_task_length
    return {name: fingerprint(name, *asked) for name in options.eval_tasks}


@contextlib.contextmanager
def naming_the_task(name: str) -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:  # a task is somebody's templates and code, and can raise anything
        raise HeadraceError(f"lm-eval could not run the task {name}: {type(error).__name__}: {error}") from error


def example_texts(names: Sequence[str], folder: str) -> list[str]:
    """Each example as it is asked, with its answer, and as its file has it."""
    texts: list[str] = []
    with loaded_tasks(names, folder) as manager, contextlib.redirect_stdout(sys.stderr):
        for name in names:
            with naming_the_task(name):
                for task in manager.load([name])["tasks"].values():
                    for example in task.eval_docs:
                        asked, answer = (_texts_in(each(example)) for each in (task.doc_to_text, task.doc_to_target))
                        texts += map("\n".join, (asked, asked + answer[:1], _texts_in(dict(example))))
    return [*filter(None, dict.fromkeys(texts))]
