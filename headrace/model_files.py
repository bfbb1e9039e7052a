"""The files of a tokenizer or model, from a folder on disk or in a bucket, or from the Hugging Face hub."""

import io
import re
from typing import Any

from headrace import storage
from headrace.errors import SettingsError, TransientError
from headrace.limits import MAX_MODEL_FILE_BYTES
from headrace.meter import Meter
from headrace.registry import resolved

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_SUFFIXES = (".model", ".json", ".tiktoken", ".spm", ".jinja", ".j2", ".txt")


class NotDownloadedError(SettingsError):
    """A git-LFS pointer stands in a file's place."""


def locate(name: str) -> str:
    """An absolute path, unless nothing is there and `name` looks like a model on the hub."""
    path = storage.absolute(resolved(name))
    if not storage.is_local(path) or storage.stat(path) or any(storage.list_folder(path)):
        return path
    name = name.strip().rstrip("/")
    is_hub_name = _HUB_NAME.fullmatch(name) and not name.endswith(_FILE_SUFFIXES)
    # `runs/typo` is a mistyped path when `runs` is a folder.
    return name if is_hub_name and not any(storage.list_folder(storage.absolute(name.split("/")[0]))) else path


def on_hub(location: str) -> bool:
    return storage.is_local(location) and not location.startswith("/")


def _metered_bar(step: str) -> Any:
    """The hub's own bar would be drawn across a stage's."""
    from huggingface_hub.utils.tqdm import tqdm

    meter = Meter(step, 0)

    class MeteredBar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": False, "file": io.StringIO()})  # type: ignore[no-untyped-call]

        def display(self, *_: Any, **__: Any) -> None:
            meter.reach(int(self.n), int(self.total or 0))

    return MeteredBar


def _is_cached(repository: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(repository, name) for name in ("config.json", "tokenizer_config.json"))
    return any(isinstance(path, str) for path in found)


def offline_hint(location: str) -> str:
    """For the end of a message about a file that was not found."""
    if not on_hub(location):
        return ""
    from huggingface_hub import constants

    return (
        f" With HF_HUB_OFFLINE, only the cache is read. Run: hf download {location}" if constants.HF_HUB_OFFLINE else ""
    )


def needs_token(repository: str) -> bool:
    """Whether the hub refuses it to somebody who has none."""
    import httpx
    import huggingface_hub
    from huggingface_hub import errors

    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, "config.json"), token=False)
    except errors.HfHubHTTPError as error:
        return error.response.status_code in (401, 403)
    except (httpx.TransportError, errors.OfflineModeIsEnabled):  # another machine may reach the hub where we do not
        return False
    return False


def _download(repository: str, name: str) -> str | None:
    import huggingface_hub
    from huggingface_hub import constants, errors

    try:
        bar = _metered_bar(f"downloading {name}")
        with storage.named_if_full(constants.HF_HUB_CACHE):
            return str(huggingface_hub.hf_hub_download(repository, name, tqdm_class=bar))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        answers = (each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError))
        status = next((answer.response.status_code for answer in answers), None)
        if status == 404 and isinstance(error, errors.LocalEntryNotFoundError):
            return None  # a mirror does not say whether the file or the model is absent
        if isinstance(error.__cause__, errors.OfflineModeIsEnabled) and _is_cached(repository):
            return None  # as in transformers, the model is then what the cache holds of it
        if isinstance(error, errors.HFValidationError) or (status and status < 429):
            raise SettingsError(
                f"{repository} is neither a path here nor a model on the Hugging Face hub that you may read. "
                "Check the name; a gated model needs HF_TOKEN."
            ) from error
        raise TransientError(f"Cannot reach the Hugging Face hub for {repository}, and it is not cached.") from error


def _downloaded(path: str | None) -> storage.File | None:
    file = storage.stat(path) if path else None
    if file and storage.is_pointer(file):
        raise NotDownloadedError(f"{path} is {storage.NOT_DOWNLOADED}.")
    return file


def find(location: str, name: str) -> storage.File | None:
    return _downloaded(_download(location, name) if on_hub(location) else f"{location}/{name}")


def _content(file: storage.File | None) -> bytes | None:
    if file and file.size > MAX_MODEL_FILE_BYTES:
        limit = f"the limit of {MAX_MODEL_FILE_BYTES:,} for a tokenizer or config"
        raise SettingsError(f"{file.path} has {file.size:,} bytes, over {limit}.")
    return storage.read(file.path) if file else None


def read(location: str, name: str) -> bytes | None:
    """One of a model's small files."""
    return _content(find(location, name))


def read_file(path: str) -> bytes | None:
    """The same, for a file that a setting names itself. None if `path` is a folder or a hub name."""
    return None if on_hub(path) else _content(_downloaded(path))
