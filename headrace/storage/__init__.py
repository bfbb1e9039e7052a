"""Files on disk or in a bucket, behind the same functions.

A path is a plain string: absolute on disk, or like `gs://bucket/name` or `s3://bucket/name`. It chooses its back end,
which says what it can do. Ask that, and not where the path is.
"""

import contextlib
import functools
import importlib.resources
import os
import pkgutil
import tempfile
import urllib.parse
from collections.abc import Collection, Iterator

from fsspec.spec import AbstractBufferedFile

from headrace.errors import SettingsError, TransientError, how_to_install
from headrace.parallel import IO_THREADS
from headrace.retries import rereading as read_twice
from headrace.storage.backend import (
    BROKEN_LINK,
    DISK,
    GCS,
    OBJECT_STORES,
    S3,
    Advice,
    Backend,
    Change,
    Client,
    File,
    Listing,
    ReadRange,
    checksum_of,
    named_if_full,
    pieces,
)

__all__ = [
    "BROKEN_LINK",
    "DISK",
    "GCS",
    "OBJECT_STORES",
    "S3",
    "Backend",
    "File",
    "Listing",
    "ReadRange",
    "named_if_full",
    "read_twice",
]

# A clone that was made without git-LFS holds a few lines of text in place of each large file.
NOT_DOWNLOADED = "not downloaded: it is only a git-LFS pointer. Run `git lfs pull`, or `hf download`"
_POINTER_START = b"version https://git-lfs.github.com/spec/"
_LARGEST_POINTER = 1024
_DOWNLOADS = 3
_outage_seconds = 0.0


def backend_of(path: str) -> Backend:
    for backend in OBJECT_STORES:
        if path.startswith(backend.prefix):
            return backend
    return DISK


@functools.cache
def _connect(backend: Backend) -> Client:
    try:
        client: Client = pkgutil.resolve_name(backend.client)()
    except ImportError as error:
        if not backend.extra:
            raise
        raise SettingsError(f"{backend.prefix} needs its client. {how_to_install(backend.extra)}") from error
    if _outage_seconds:
        client.wait_out_outages(_outage_seconds)
    return client


def _client(path: str) -> Client:
    return _connect(backend_of(path))


def is_local(path: str) -> bool:
    return backend_of(path).is_local


def is_native(path: str) -> bool:
    return backend_of(path).is_native


def has_latency(path: str) -> bool:
    return backend_of(path).has_latency


def threads_for(path: str, most: int = IO_THREADS) -> int:
    """For many small requests. Threads hide latency, and without any would only contend for the interpreter."""
    return most if has_latency(path) else 1


def bucket_of(path: str) -> str:
    """Like `gs://name`. Empty on disk."""
    return "" if is_local(path) else "/".join(path.split("/")[:3])


def parents(path: str) -> Iterator[str]:
    """The folders that hold it, nearest first. A bucket is the last, and the disk's root is left out."""
    prefix = backend_of(path).prefix
    folder = path.rpartition("/")[0]
    while len(folder) > len(prefix):
        yield folder
        folder = folder.rpartition("/")[0]


def link_to(path: str) -> str:
    """For a browser."""
    backend = backend_of(path)
    return backend.link_prefix + urllib.parse.quote(path.removeprefix(backend.prefix))


def absolute(path: str) -> str:
    """The form in which paths are stored: independent of the working folder, with no trailing slash."""
    path = path.strip()
    if prefix := backend_of(path).prefix:
        return prefix + "/".join(part for part in path.removeprefix(prefix).split("/") if part)
    if "://" in path:
        known = " and ".join(each.prefix for each in OBJECT_STORES)
        raise SettingsError(f"{path}: only local paths, {known} are supported.")
    return os.path.abspath(os.path.expanduser(path))


def list_folder(folder: str) -> Listing:
    """One level of a folder, in name order, never from a cache. A missing folder is empty."""
    files, folders = _client(folder).list_folder(folder)
    return Listing(sorted(files), sorted(folders))


def stat(path: str) -> File | None:
    return _client(path).stat(path)


def change_time(file: File) -> int | None:
    """When a file on disk was last changed in a way that its stamp does not show, as by `cp -p` or `rsync`."""
    if not is_local(file.path):
        return None
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(file.path)
        return None if status.st_ctime_ns == status.st_mtime_ns else status.st_ctime_ns
    return None


def written_at(file: File) -> float:
    """When it was last written, in seconds since 1970."""
    return _client(file.path).written_at(file)


def read(path: str) -> bytes:
    return _client(path).read(path)


def read_from(path: str, offset: int, most: int | None = None) -> bytes:
    """What a growing file holds past `offset`; nothing if it does not exist yet."""
    return _client(path).read_from(path, offset, most)


def checksum(file: File) -> str:
    """CRC32C. The file is read unless its storage keeps one."""
    return _client(file.path).checksum(file)


def checksum_of_start(file: File, size: int) -> str:
    """What `checksum` would give if the file ended there."""
    return checksum_of(range_reader(file), size)


def files_under(folder: str) -> Iterator[File]:
    files, folders = list_folder(folder)
    yield from files
    for name in folders:
        yield from files_under(f"{folder}/{name}")


def range_reader(file: File) -> ReadRange:
    """Reads ranges of exactly this version of the file, and raises DataError if it was replaced."""
    return _client(file.path).range_reader(file)


def download(file: File, to: str, expected_checksum: str | None = None) -> None:
    """For a library that opens only local files."""
    os.makedirs(os.path.dirname(to), exist_ok=True)
    for _ in range(_DOWNLOADS):
        with named_if_full(to), open(to, "wb") as out:
            out.writelines(pieces(range_reader(file), file.size))
        if not expected_checksum or checksum(File(to, file.size, "")) == expected_checksum:
            return
    raise TransientError(f"Storage keeps sending bytes of {file.path} that do not match their checksum.")


def write(path: str, content: bytes) -> None:
    """Creates or replaces a file atomically."""
    with writing(path) as scratch, open(scratch, "wb") as out:
        out.write(content)


def create(path: str, content: bytes) -> bool:
    """Writes a file only if it is not there. Of several racing callers, exactly one gets True."""
    return _client(path).create(path, content)


def update(path: str, change: Change) -> None:
    """Reads, changes and writes a file as one step, whoever else does. `change` may be called more than once."""
    _client(path).update(path, change)


@contextlib.contextmanager
def writing(path: str) -> Iterator[str]:
    """Gives a local scratch file, which becomes `path` atomically if the block ends without an error."""
    folder = os.path.dirname(path) if is_local(path) else None
    if folder:
        os.makedirs(folder, exist_ok=True)
    scratch = os.path.join(folder or tempfile.gettempdir(), f".{os.urandom(8).hex()}.tmp")
    try:
        with named_if_full(path if folder else scratch):
            yield scratch
        _client(path).publish(scratch, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)


def publish(scratch: str, path: str) -> None:
    """Makes a local file `path` atomically. On disk it is moved, so both must be on one file system."""
    if is_local(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    _client(path).publish(scratch, path)


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    _client(path).remove(path)


def advice(path: str, zones: Collection[str]) -> list[Advice]:
    """On the settings of its bucket, which machines in these zones of Google Cloud are to use."""
    return _client(path).advice(bucket_of(path), zones)


def refuses_workload_identity(path: str) -> bool:
    """Whether its bucket is known to turn away a GKE pod that has no Google service account behind it."""
    return _client(path).refuses_workload_identity(bucket_of(path))


def public_variables() -> dict[str, str]:
    """What other machines need of this environment to find the same servers."""
    return {name: os.environ[name] for each in OBJECT_STORES for name in each.public_variables if name in os.environ}


def bootstrap_program() -> str:
    return importlib.resources.files(__package__).joinpath("bootstrap.py").read_text()


def wait_out_outages(seconds: float) -> None:
    """From now on, each request of this process to any storage is retried for so long, a library's too."""
    global _outage_seconds
    _outage_seconds = seconds
    _connect.cache_clear()


def is_pointer_text(content: bytes) -> bool:
    return len(content) < _LARGEST_POINTER and content.startswith(_POINTER_START)


def is_pointer(file: File) -> bool:
    return 0 < file.size < _LARGEST_POINTER and is_pointer_text(range_reader(file)(0, file.size))


class RangeFile(AbstractBufferedFile):  # type: ignore[misc]
    """A file object over ranged reads, for libraries that want one. They get our retries and stamp checks."""

    def __init__(self, read: ReadRange, size: int) -> None:
        super().__init__(fs=None, path="", cache_type="none", size=size)
        self._read = read

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._read(start, end - start)
