"""Cloud Storage. gcsfs reads and writes, with its six bounded retries; google-cloud-storage does
the conditional writes."""

import base64
import contextlib
import datetime
import functools
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

import fsspec
import google_crc32c
import tenacity
from gcsfs.retry import HttpError, is_retriable
from google.auth.exceptions import GoogleAuthError
from tenacity import retry_if_exception_type, stop_after_attempt

from headrace.errors import HeadraceError, SettingsError, TransientError
from headrace.meter import share_listener
from headrace.parallel import map_in_threads
from headrace.storage.backend import Change, File, Listing, ReadRange, require_unchanged
from headrace.storage.outages import NO_CREDENTIALS, PatientFileSystem, is_failed_refresh

REQUEST_TIMEOUT_SECONDS = 120

# gcsfs logs a traceback for each error that it also raises.
logging.getLogger("gcsfs").setLevel(logging.CRITICAL)


# The requests behind these two succeeded, so the clients' own retries do not cover them.
class _BadAnswer(TransientError): ...


class _LostRace(TransientError): ...


_repeat_read = tenacity.retry(retry=retry_if_exception_type(_BadAnswer), stop=stop_after_attempt(3), reraise=True)
_repeat_update = tenacity.retry(
    retry=retry_if_exception_type(_LostRace),
    stop=stop_after_attempt(30),
    wait=tenacity.wait_random_exponential(0.1, max=2),
    reraise=True,
)


def _client() -> Any:
    return PatientFileSystem(use_listings_cache=False, requests_timeout=REQUEST_TIMEOUT_SECONDS)


@functools.cache
def _conditional_client() -> Any:
    from google.cloud import storage

    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return storage.Client.create_anonymous_client()
    return storage.Client(project=None)


def _split(path: str) -> tuple[str, str]:
    bucket, _, name = path.removeprefix("gs://").partition("/")
    return bucket, name


def _file(bucket: str, item: dict[str, Any]) -> File:
    return File(f"gs://{bucket}/{item['name']}", int(item["size"]), f"crc32c:{item['crc32c']}")


@contextlib.contextmanager
def translating_errors(path: str) -> Iterator[None]:
    """Turns the clients' many errors into one of ours, which says whether a retry can help."""
    try:
        yield
    except (FileNotFoundError, HeadraceError):
        raise
    except Exception as error:
        code = getattr(error, "code", None)
        if is_failed_refresh(error):
            raise TransientError(f"Cannot get a Google Cloud token for {path}: {error}") from error
        if code == 401 or isinstance(error, GoogleAuthError):
            raise HeadraceError(NO_CREDENTIALS.format(path)) from error
        if code == 403 or str(error).startswith("Forbidden"):
            raise HeadraceError(
                f"No permission for {path}. Grant this account roles/storage.objectViewer on a bucket it "
                "reads, and roles/storage.objectUser on one it writes."
            ) from error
        if is_retriable(error) or isinstance(error, TimeoutError | ConnectionError) or code in (429, 500, 503):
            raise TransientError(f"Cloud Storage keeps failing for {path}: {error!r}") from error
        if isinstance(error, HttpError | ValueError):
            raise HeadraceError(f"Cloud Storage refused the request for {path}: {error}") from error
        raise


@contextlib.contextmanager
def _writing_to(path: str) -> Iterator[None]:
    try:
        with translating_errors(path):
            yield
    except FileNotFoundError as error:
        raise SettingsError(f"Cannot write {path}: the bucket does not exist.") from error


class Bucket:
    def settings(self, path: str) -> dict[str, Any]:
        """Of the bucket itself, as its API names them."""
        with translating_errors(path):
            return dict(_client().call("GET", "b/{}", _split(path)[0], json_out=True))

    def list_folder(self, folder: str) -> Listing:
        bucket, name = _split(folder)
        prefix = f"{name}/" if name else None
        listing, token = Listing([], []), None
        with contextlib.suppress(FileNotFoundError), translating_errors(folder):
            while True:
                page = _client().call(
                    "GET", "b/{}/o", bucket, prefix=prefix, delimiter="/", maxResults=5000, pageToken=token,
                    fields="nextPageToken,prefixes,items(name,size,crc32c)", json_out=True,
                )  # fmt: skip
                items = (item for item in page.get("items", []) if not item["name"].endswith("/"))
                listing.files.extend(_file(bucket, item) for item in items)
                listing.folders.extend(each.split("/")[-2] for each in page.get("prefixes", []))
                if not (token := page.get("nextPageToken")):
                    break
        return listing

    def _describe(self, path: str) -> tuple[File | None, str | None]:
        """The object as it is now, and its generation."""
        bucket, name = _split(path)
        with contextlib.suppress(FileNotFoundError), translating_errors(path):
            if name:
                item = _client().call("GET", "b/{}/o/{}", bucket, name, json_out=True)
                return _file(bucket, item), item["generation"]
        return None, None

    def stat(self, path: str) -> File | None:
        return self._describe(path)[0]

    def written_at(self, file: File) -> float:
        with translating_errors(file.path):
            item = _client().call("GET", "b/{}/o/{}", *_split(file.path), json_out=True)
        return datetime.datetime.fromisoformat(item["timeCreated"]).timestamp()  # `updated` also moves with metadata

    @_repeat_read
    def read(self, path: str) -> bytes:
        with translating_errors(path):
            headers, content = _client().call("GET", _client().url(path))
        checksum = base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode()
        stated = ",".join(headers.getall("X-Goog-Hash", []))
        if "crc32c" not in stated or checksum in stated or "X-Guploader-Response-Body-Transformations" in headers:
            return bytes(content)
        raise _BadAnswer(f"Cloud Storage keeps sending bytes of {path} that do not match their checksum.")

    def read_from(self, path: str, offset: int, most: int | None) -> bytes:
        file = self.stat(path)
        if not file or file.size <= offset:
            return b""
        return self._range(path, None, offset, min(offset + (most or file.size), file.size))

    def _range(self, path: str, generation: str | None, start: int, stop: int) -> bytes:
        with translating_errors(path):
            url = _client().url(path) + (f"&generation={generation}" if generation else "")
            return bytes(_client().call("GET", url, headers={"Range": f"bytes={start}-{stop - 1}"})[1])

    def range_reader(self, file: File) -> ReadRange:
        lock = threading.Lock()
        generation: str | None = None

        def read(offset: int, size: int) -> bytes:
            nonlocal generation
            stop = min(offset + size, file.size)
            if stop <= offset:
                return b""
            with lock:
                if generation is None:
                    found, current = self._describe(file.path)
                    require_unchanged(file, found)
                    generation = current
                pinned = generation
            # Asking for one generation makes a replaced object a 404, not a mix of two versions.
            with contextlib.suppress(FileNotFoundError):
                if len(content := self._range(file.path, pinned, offset, stop)) == stop - offset:
                    return content
            generation = None
            raise _BadAnswer(f"Cloud Storage keeps sending the wrong range of {file.path}.")

        return _repeat_read(read)

    def publish(self, scratch: str, path: str) -> None:
        note = share_listener()  # gcsfs calls back on its own thread
        callback = fsspec.Callback(hooks={"share": lambda size, sent: note(sent / (size or 1))})
        with _writing_to(path):
            _client().put_file(scratch, path, callback=callback)

    def _write_if(self, path: str, content: bytes, generation: int) -> bool:
        """Generation 0 stands for an absent object."""
        from google.api_core.exceptions import NotFound, PreconditionFailed

        bucket, name = _split(path)
        with _writing_to(path):
            try:
                blob = _conditional_client().bucket(bucket).blob(name)
                blob.upload_from_string(content, if_generation_match=generation)
            except PreconditionFailed:
                return False
            except NotFound as error:
                raise FileNotFoundError(path) from error
        return True

    def create(self, path: str, content: bytes) -> bool:
        return not self.stat(path) and self._write_if(path, content, 0)

    @_repeat_update
    def update(self, path: str, change: Change) -> None:
        # The generation first: content that is newer than it fails the precondition, and is read again.
        generation = self._describe(path)[1]
        if not self._write_if(path, change(self.read(path) if generation else None), int(generation or 0)):
            raise _LostRace(f"{path} is changed by others so often that it could not be updated.")

    def remove(self, path: str) -> None:
        files, folders = self.list_folder(path)
        for folder in folders:
            self.remove(f"{path}/{folder}")
        map_in_threads(self._remove_object, [*(file.path for file in files), path])

    def _remove_object(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), translating_errors(path):
            _client().rm_file(path)
