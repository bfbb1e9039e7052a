"""Google Cloud Storage. gcsfs reads and writes, and tries each request six times. google-cloud-storage does the
conditional writes."""

import asyncio
import base64
import contextlib
import datetime
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any

import fsspec
import gcsfs.core
import google_crc32c
from gcsfs.retry import HttpError, is_retriable
from google.auth.exceptions import GoogleAuthError, RefreshError, TransportError

from headrace import retries
from headrace.errors import HeadraceError, SettingsError, TransientError
from headrace.meter import share_listener
from headrace.storage.backend import (
    GCS,
    Advice,
    Change,
    File,
    Listing,
    NamedWrite,
    ReadRange,
    remove_objects,
    require_unchanged,
)

log = logging.getLogger(__name__)
# gcsfs logs a traceback for each error that it also raises.
logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
# For Orbax's client too: TensorStore and other hosts write to folders that it has listed.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False

NO_CREDENTIALS = (
    "No valid Google Cloud credentials for {}. Run `gcloud auth application-default login`, "
    "or set GOOGLE_APPLICATION_CREDENTIALS."
)
_REQUEST_TIMEOUT_SECONDS = 120
_SECONDS_BETWEEN_WARNINGS = 120
_READ_ATTEMPTS = 3


# The requests behind these two succeeded, so the clients' own retries do not cover them.
class _BadAnswer(TransientError): ...


class _LostRace(TransientError): ...


def is_failed_refresh(error: BaseException) -> bool:
    """The credentials may be fine: it is the token's server that did not answer."""
    if isinstance(error, RefreshError):
        return bool(error.retryable) or isinstance(error.__cause__, TransportError)
    return isinstance(error, TransportError)


def _is_outage(error: Exception) -> bool:
    if is_failed_refresh(error) or isinstance(error, TimeoutError | ConnectionError):
        return True
    return is_retriable(error) and not isinstance(error, RefreshError) and getattr(error, "code", None) != 401


class _FileSystem(gcsfs.core.GCSFileSystem):  # type: ignore[misc]
    """It can wait out an outage, where gcsfs alone gives up after half a minute."""

    outage_timeout_seconds = 0.0
    _warned_at = -math.inf

    async def _request(self, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + self.outage_timeout_seconds
        while True:
            try:
                return await super()._request(*args, **kwargs)
            except Exception as error:
                if not _is_outage(error) or time.monotonic() >= deadline:
                    raise
                if time.monotonic() > self._warned_at + _SECONDS_BETWEEN_WARNINGS:
                    self._warned_at = time.monotonic()
                    log.warning("Cloud Storage is failing, and is waited for: %r", error)
            await asyncio.sleep(1)


def _client() -> Any:
    return _FileSystem(use_listings_cache=False, requests_timeout=_REQUEST_TIMEOUT_SECONDS)


@functools.cache
def _conditional_client() -> Any:
    from google.cloud import storage

    if os.environ.get("STORAGE_EMULATOR_HOST"):
        return storage.Client.create_anonymous_client()
    return storage.Client(project=None)


def _split(path: str) -> tuple[str, str]:
    bucket, _, name = path.removeprefix(GCS.prefix).partition("/")
    return bucket, name


def _file(bucket: str, item: dict[str, Any]) -> File:
    return File(f"{GCS.prefix}{bucket}/{item['name']}", int(item["size"]), f"crc32c:{item['crc32c']}")


@contextlib.contextmanager
def _translating_errors(path: str) -> Iterator[None]:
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
        with _translating_errors(path):
            yield
    except FileNotFoundError as error:
        raise SettingsError(f"Cannot write {path}: the bucket does not exist.") from error


def _bucket_settings(path: str) -> dict[str, Any]:
    """Of the bucket itself, as its API names them."""
    with _translating_errors(path):
        return dict(_client().call("GET", "b/{}", _split(path)[0], json_out=True))


class CloudStorage:
    def list_folder(self, folder: str) -> Listing:
        bucket, name = _split(folder)
        prefix = f"{name}/" if name else None
        listing, token = Listing([], []), None
        with contextlib.suppress(FileNotFoundError), _translating_errors(folder):
            while True:
                page = _client().call(
                    "GET", "b/{}/o", bucket, prefix=prefix, delimiter="/", maxResults=5000, pageToken=token,
                    fields="nextPageToken,prefixes,items(name,size,crc32c)", json_out=True,
                )  # fmt: skip
                items = (item for item in page.get("items", []) if not item["name"].endswith("/"))
                listing.files.extend(_file(bucket, item) for item in items)
                listing.folders.extend(each.split("/")[-2] for each in page.get("prefixes", []))
                token = page.get("nextPageToken")
                if not token:
                    break
        return listing

    def _describe(self, path: str) -> tuple[File | None, dict[str, Any]]:
        """The object as it is now, and all that the API says of it."""
        bucket, name = _split(path)
        with contextlib.suppress(FileNotFoundError), _translating_errors(path):
            if name:
                item = _client().call("GET", "b/{}/o/{}", bucket, name, json_out=True)
                return _file(bucket, item), item
        return None, {}

    def stat(self, path: str) -> File | None:
        return self._describe(path)[0]

    def written_at(self, file: File) -> float:
        with _translating_errors(file.path):
            item = _client().call("GET", "b/{}/o/{}", *_split(file.path), json_out=True)
        return datetime.datetime.fromisoformat(item["timeCreated"]).timestamp()  # `updated` also moves with metadata

    def checksum(self, file: File) -> str:
        return file.stamp

    @retries.rereading(_BadAnswer, attempts=_READ_ATTEMPTS).wraps
    def read(self, path: str) -> bytes:
        with _translating_errors(path):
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
        with _translating_errors(path):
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
                    found, item = self._describe(file.path)
                    require_unchanged(file, found)
                    generation = item["generation"]
                pinned = generation
            # Asking for one generation makes a replaced object a 404, not a mix of two versions.
            with contextlib.suppress(FileNotFoundError):
                content = self._range(file.path, pinned, offset, stop)
                if len(content) == stop - offset:
                    return content
            generation = None
            raise _BadAnswer(f"Cloud Storage keeps sending the wrong range of {file.path}.")

        return retries.rereading(_BadAnswer, attempts=_READ_ATTEMPTS).wraps(read)

    def publish(self, scratch: str, path: str) -> None:
        note = share_listener()  # gcsfs calls back on its own thread
        callback = fsspec.Callback(hooks={"share": lambda size, sent: note(sent / (size or 1))})
        with _writing_to(path):
            _client().put_file(scratch, path, callback=callback)

    def _write_if(self, path: str, content: bytes, item: dict[str, Any]) -> bool:
        """If the object is still as `item` describes it. Generation 0 stands for an absent one."""
        from google.api_core.exceptions import NotFound, PreconditionFailed

        bucket, name = _split(path)
        write = NamedWrite(item.get("metadata") or {})
        with _writing_to(path):
            try:
                blob = _conditional_client().bucket(bucket).blob(name)
                blob.metadata = write.metadata
                blob.upload_from_string(content, if_generation_match=int(item.get("generation", 0)))
            except PreconditionFailed:
                return write.is_in(self._describe(path)[1].get("metadata") or {})
            except NotFound as error:
                raise FileNotFoundError(path) from error
        return True

    def create(self, path: str, content: bytes) -> bool:
        return not self.stat(path) and self._write_if(path, content, {})

    @retries.on_conflict(_LostRace).wraps
    def update(self, path: str, change: Change) -> None:
        # The generation first: content that is newer than it fails the precondition, and is read again.
        found, item = self._describe(path)
        if not self._write_if(path, change(self.read(path) if found else None), item):
            raise _LostRace(f"{path} is changed by others so often that it could not be updated.")

    def remove(self, path: str) -> None:
        remove_objects(path, self.list_folder, self._remove_object)

    def _remove_object(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), _translating_errors(path):
            _client().rm_file(path)

    def refuses_workload_identity(self, bucket: str) -> bool:
        try:
            access = _bucket_settings(bucket).get("iamConfiguration", {}).get("uniformBucketLevelAccess", {})
        except (HeadraceError, OSError):  # a run needs no right to read a bucket's settings
            return False
        return access.get("enabled") is False

    def advice(self, bucket: str, zones: Collection[str]) -> list[Advice]:
        try:
            settings = _bucket_settings(bucket)
        except (HeadraceError, OSError):
            unknown = "They could not be checked without storage.buckets.get."
            return [Advice("the bucket's region and soft delete", unknown)]
        advice = []
        if days := int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)) / 86400:
            cost = f"Each checkpoint that is removed is still billed for {days:g} days."
            advice.append(Advice("soft delete", cost, f"gcloud storage buckets update {bucket} --clear-soft-delete"))
        location = settings.get("location", "").lower()
        if elsewhere := [zone for zone in zones if zone.rpartition("-")[0] != location]:
            cost = f"It is in {location}, so a slice in {', '.join(elsewhere)} pays to move each checkpoint."
            advice.append(Advice("the bucket's region", cost, "Use a bucket in the slices' region."))
        return advice

    def wait_out_outages(self, seconds: float) -> None:
        _FileSystem.outage_timeout_seconds = seconds
        for protocol in ("gs", "gcs"):  # Orbax finds its client there
            fsspec.register_implementation(protocol, _FileSystem, clobber=True)
