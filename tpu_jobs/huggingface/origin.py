"""The small files that a model and a tokenizer from Hugging Face came with, kept so that an export can give them back.

Imports no JAX.
"""

import json
import logging
from collections.abc import Iterable

from configs.run_config import RunConfig
from headrace import model_files, storage
from headrace.errors import HeadraceError, TransientError
from headrace.run_folder import RunFolder
from tpu_jobs.huggingface.adapters import adapter_at
from tpu_jobs.huggingface.model_config import longest_context
from tpu_jobs.huggingface.sources import split_checkpoint
from tpu_jobs.run_record import RunRecord

log = logging.getLogger(__name__)

Files = dict[str, bytes]
MODEL_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_COMPLETE = ".complete"
_LONGEST_LINE = 1000  # of runs that continue one another


def _read(location: str, names: Iterable[str]) -> Files:
    """Nothing without the first, which tells a Hugging Face folder."""
    first, *others = names
    if (content := model_files.read(location, first)) is None:
        return {}
    found = {first: content}
    for name in others:
        try:
            if (content := model_files.read(location, name)) is not None:
                found[name] = content
        except TransientError:  # without the hub, only what was downloaded is there
            log.debug("%s", f"{location} may have a {name}, which is not at hand.")
        except model_files.NotDownloadedError as error:  # one that the tokenizer needs is refused when that is loaded
            log.warning("%s", f"{error} An export goes without it.")
    return found


def _run_at(location: str) -> tuple[RunFolder, RunRecord] | None:
    """Also if its checkpoints are gone, or if `location` is its tokenizer."""
    if model_files.on_hub(location):
        return None
    if storage.stat(location):
        location = location.rpartition("/")[0]
    for folder in (split_checkpoint(location)[0], RunFolder(location.removesuffix("/tokenizer"))):
        if record := RunRecord.load_if_present(folder.record):
            return folder, record
    return None


def _starting_model(record: RunRecord) -> str:
    return str(record.settings["load_full_state_path"] or record.settings["load_parameters_path"])


def _inherited(location: str, names: tuple[str, ...]) -> Files:
    """A run of the first release kept none, so its own source is asked."""
    for _ in range(_LONGEST_LINE):
        if not location:
            break
        if not (run := _run_at(location)):
            is_file = not model_files.on_hub(location) and storage.stat(location)
            files = _read(location.rpartition("/")[0] if is_file else location, names)
            if files or is_file or not (adapter := adapter_at(location)):
                return files
            location = adapter.base
            continue
        folder, record = run
        if storage.stat(f"{folder.origin}/{_COMPLETE}"):
            return _read(folder.origin, names)
        location = (names is TOKENIZER_FILES and record.settings["tokenizer_path"]) or _starting_model(record)
    return {}


def origin_files(model: str, tokenizer: str) -> Files:
    """Each is a run, or a Hugging Face folder or hub name. Only a model from there gets its tokenizer's files back."""
    of_model = _inherited(model, MODEL_FILES)
    return of_model | _inherited(tokenizer or model, TOKENIZER_FILES) if of_model else {}


def began_as_an_open_model(config: RunConfig) -> bool:
    """A run that has begun knows it, whatever has become of its starting model."""
    if not config.model.starting_model:
        return False
    run = _run_at(config.run_folder.path) or _run_at(config.model.starting_model)
    return not run or storage.stat(f"{run[0].origin}/{MODEL_FILES[0]}") is not None


def context_length(location: str) -> int:
    """The longest that the model was made for, or was trained with since."""
    run, content = _run_at(location), _inherited(location, MODEL_FILES[:1]).get(MODEL_FILES[0])
    return max(
        run[1].settings["max_target_length"] if run else 0, longest_context(json.loads(content)) if content else 0
    )


def keep_origin(folder: RunFolder, model: str, tokenizer: str, is_resumed: bool) -> None:
    if is_resumed and storage.stat(f"{folder.origin}/{_COMPLETE}"):
        return
    try:
        files = origin_files(model, tokenizer)
    except HeadraceError:
        if is_resumed:  # its source may be out of reach by now, and it does not need it
            return
        raise
    storage.remove(folder.origin)
    for name, content in (files | {_COMPLETE: b""} if files else {}).items():
        storage.write(f"{folder.origin}/{name}", content)
