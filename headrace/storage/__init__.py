"""Files on disk or in a Cloud Storage bucket, behind the same functions.

A path is a plain string: absolute on disk, or `gs://bucket/name`.
"""

import base64
import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

import google_crc32c
import tenacity
from fsspec.spec import AbstractBufferedFile

from headrace.errors import SettingsError
from headrace.storage.backend import Change, File, Listing, ReadRange, named_if_full
from headrace.storage.disk import Disk

if TYPE_CHECKING:
    from headrace.storage.bucket import Bucket

__all__ = ["File", "Listing", "ReadRange", "named_if_full"]
_CHECKED_BYTES = 8 << 20


def in_bucket(path: str) -> bool:
    return path.startswith("gs://")


def absolute(path: str) -> str:
    """The form in which paths are stored: independent of the working folder, with no trailing slash."""
    path = path.strip()
    if in_bucket(path):
        return "gs://" + "/".join(part for part in path.removeprefix("gs://").split("/") if part)
    if "://" in path:
        raise SettingsError(f"{path}: only local paths and gs:// are supported.")
    return os.path.abspath(os.path.expanduser(path))


def _backend(path: str) -> "Disk | Bucket":
    if not in_bucket(path):
        return Disk()
    from headrace.storage.bucket import Bucket  # gcsfs takes a second to import

    return Bucket()


def list_folder(folder: str) -> Listing:
    """One level of a folder, in name order, never from a cache. A missing folder is empty."""
    files, folders = _backend(folder).list_folder(folder)
    return Listing(sorted(files), sorted(folders))


def stat(path: str) -> File | None:
    return _backend(path).stat(path)


def change_time(file: File) -> int | None:
    """When a file on disk was last changed in a way that its stamp does not show, as by `cp -p` or `rsync`."""
    return None if in_bucket(file.path) else Disk().change_time(file.path)


def written_at(file: File) -> float:
    """When it was last written, in seconds since 1970."""
    return _backend(file.path).written_at(file)


def read(path: str) -> bytes:
    return _backend(path).read(path)


def read_from(path: str, offset: int, most: int | None = None) -> bytes:
    """What a growing file holds past `offset`; nothing if it does not exist yet."""
    return _backend(path).read_from(path, offset, most)


def checksum(file: File) -> str:
    """CRC32C, which a bucket knows without reading the file."""
    return file.stamp if in_bucket(file.path) else Disk().checksum(file.path)


def checksum_of_start(file: File, size: int) -> str:
    """What `checksum` would give if the file ended there."""
    crc, read = google_crc32c.Checksum(), range_reader(file)
    for offset in range(0, size, _CHECKED_BYTES):
        crc.update(read(offset, min(_CHECKED_BYTES, size - offset)))
    return f"crc32c:{base64.b64encode(crc.digest()).decode()}"


def files_under(folder: str) -> Iterator[File]:
    files, folders = list_folder(folder)
    yield from files
    for name in folders:
        yield from files_under(f"{folder}/{name}")


def range_reader(file: File) -> ReadRange:
    """Reads ranges of exactly this version of the file, and raises DataError if it was replaced."""
    return _backend(file.path).range_reader(file)


def write(path: str, content: bytes) -> None:
    """Creates or replaces a file atomically."""
    with writing(path) as scratch, open(scratch, "wb") as out:
        out.write(content)


def create(path: str, content: bytes) -> bool:
    """Writes a file only if it is not there. Of several racing callers, exactly one gets True."""
    return _backend(path).create(path, content)


def update(path: str, change: Change) -> None:
    """Reads, changes and writes a file as one step, whoever else does. `change` may be called more than once."""
    _backend(path).update(path, change)


@contextlib.contextmanager
def writing(path: str) -> Iterator[str]:
    """Gives a local scratch file, which becomes `path` atomically if the block ends without an error."""
    folder = None if in_bucket(path) else os.path.dirname(path)
    if folder:
        os.makedirs(folder, exist_ok=True)
    scratch = os.path.join(folder or tempfile.gettempdir(), f".{os.urandom(8).hex()}.tmp")
    try:
        with named_if_full(path if folder else scratch):
            yield scratch
        _backend(path).publish(scratch, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    _backend(path).remove(path)


# A clone that was made without git-LFS holds a few lines of text in place of each large file.


NOT_DOWNLOADED = "not downloaded: it is only a git-LFS pointer. Run `git lfs pull`, or `hf download`"
_POINTER_START, _LARGEST_POINTER = b"version https://git-lfs.github.com/spec/", 1024


def is_pointer(file: File) -> bool:
    return 0 < file.size < _LARGEST_POINTER and range_reader(file)(0, file.size).startswith(_POINTER_START)


# A file object over ranged reads, for libraries that want one. They get our retries and stamp checks.


class RangeFile(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, read: ReadRange, size: int) -> None:
        super().__init__(fs=None, path="", cache_type="none", size=size)
        self._read = read

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._read(start, end - start)


# Storage may send bad bytes once, so what does not decode is read again before it counts as damaged.


def read_twice(*errors: type[BaseException]) -> tenacity.Retrying:
    """Call it with a function and its arguments."""
    retry = tenacity.retry_if_exception_type(errors)
    return tenacity.Retrying(retry=retry, stop=tenacity.stop_after_attempt(2), reraise=True)
