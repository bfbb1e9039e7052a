"""The kinds of storage, what each can do, and what its client has to offer."""

import base64
import contextlib
import errno
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

import google_crc32c

from headrace.errors import DataError
from headrace.parallel import map_in_threads

# (offset, size) to bytes; fewer than `size` only at the end of the file.
ReadRange = Callable[[int, int], bytes]
# A file's content, or None if it is absent, to its new content.
Change = Callable[[bytes | None], bytes]

BROKEN_LINK = "broken link"  # as a stamp
_PIECE_BYTES, _PIECES_AT_ONCE = 8 << 20, 4
_WRITES, _WRITES_KEPT = "headrace-writes", 64  # S3 keeps 2 KB of metadata


class Backend(NamedTuple):
    """A kind of storage. Asking what it can do loads no client."""

    prefix: str  # of its paths
    client: str  # as `module:class`, imported on first use
    is_local: bool  # the operating system can open, rename, link, lock and append to its files
    has_latency: bool  # a request takes so long that many at once, and large ones, pay
    stamp_is_checksum: bool  # so `checksum` reads nothing
    link_prefix: str  # in place of `prefix`, for a browser
    is_native: bool = True  # TensorStore, TensorFlow, ArrayRecord and JAX's cache open its paths themselves
    extra: str = ""  # that installs its client
    bootstrap_package: str = ""  # that bootstrap.py installs where it needs a client
    public_variables: tuple[str, ...] = ()  # that say where its server is, and hold no secret


DISK = Backend(
    prefix="",
    client="headrace.storage.disk:Disk",
    is_local=True,
    has_latency=False,
    stamp_is_checksum=False,
    link_prefix="file://",
)
GCS = Backend(
    prefix="gs://",
    client="headrace.storage.gcs:CloudStorage",
    is_local=False,
    has_latency=True,
    stamp_is_checksum=True,
    link_prefix="https://storage.cloud.google.com/",
    bootstrap_package="google-auth[requests]",
    public_variables=("STORAGE_EMULATOR_HOST",),
)
S3 = Backend(
    prefix="s3://",
    client="headrace.storage.s3:S3Storage",
    is_local=False,
    has_latency=True,
    stamp_is_checksum=False,
    link_prefix="s3://",  # each provider has a console of its own
    is_native=False,
    extra="s3",
    bootstrap_package="boto3",
    public_variables=(
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
        "AWS_DEFAULT_REGION",
        "AWS_REQUEST_CHECKSUM_CALCULATION",
    ),
)
OBJECT_STORES = (GCS, S3)


class File(NamedTuple):
    """A file on disk or in a bucket."""

    path: str
    size: int
    stamp: str  # free to get and changes with the content: a CRC32C, an ETag or a modification time

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Listing(NamedTuple):
    files: list[File]
    folders: list[str]  # names


class Advice(NamedTuple):
    """About a setting of a bucket that costs money."""

    name: str
    detail: str
    fix: str = ""


class Client(Protocol):
    """`headrace.storage` has a function of the same name for most of these, which says what it has to do."""

    def list_folder(self, folder: str) -> Listing: ...

    def stat(self, path: str) -> File | None: ...

    def written_at(self, file: File) -> float: ...

    def checksum(self, file: File) -> str: ...

    def read(self, path: str) -> bytes: ...

    def read_from(self, path: str, offset: int, most: int | None) -> bytes: ...

    def range_reader(self, file: File) -> ReadRange: ...

    def publish(self, scratch: str, path: str) -> None:
        """Makes a local file into `path`, atomically."""

    def create(self, path: str, content: bytes) -> bool: ...

    def update(self, path: str, change: Change) -> None: ...

    def remove(self, path: str) -> None: ...

    def advice(self, bucket: str, zones: Collection[str]) -> list[Advice]: ...

    def refuses_workload_identity(self, bucket: str) -> bool: ...

    def wait_out_outages(self, seconds: float) -> None: ...


def _writes_in(metadata: Mapping[str, str]) -> list[str]:
    return [name for key, names in metadata.items() if key.lower() == _WRITES for name in names.split(",")]


class NamedWrite:
    """A conditional write whose answer was lost is sent again, and fails its own condition. So an object's metadata
    names its last writes, which tells a writer that it has won, even if others have followed."""

    def __init__(self, earlier_metadata: Mapping[str, str]) -> None:
        self._name = os.urandom(6).hex()
        self.metadata = {_WRITES: ",".join([*_writes_in(earlier_metadata), self._name][-_WRITES_KEPT:])}

    def is_in(self, metadata: Mapping[str, str]) -> bool:
        return self._name in _writes_in(metadata)


def remove_objects(path: str, list_folder: Callable[[str], Listing], remove_object: Callable[[str], None]) -> None:
    """A bucket has no folders, so each object under the path is removed, and one of that very name."""
    files, folders = list_folder(path)
    for folder in folders:
        remove_objects(f"{path}/{folder}", list_folder, remove_object)
    map_in_threads(remove_object, [*(file.path for file in files), path])


def pieces(read: ReadRange, size: int) -> Iterator[bytes]:
    """Several are read at once, since one request gets only a part of a bucket's speed."""
    offsets = range(0, size, _PIECE_BYTES)
    for first in range(0, len(offsets), _PIECES_AT_ONCE):
        yield from map_in_threads(lambda at: read(at, min(_PIECE_BYTES, size - at)), offsets[first:][:_PIECES_AT_ONCE])


def checksum_of(read: ReadRange, size: int, on_share: Callable[[float], None] = lambda share: None) -> str:
    crc, done = google_crc32c.Checksum(), 0
    for piece in pieces(read, size):
        crc.update(piece)
        done += len(piece)
        on_share(done / size)
    return f"crc32c:{base64.b64encode(crc.digest()).decode()}"


def require_unchanged(expected: File, found: File | None) -> None:
    if expected.stamp == BROKEN_LINK:
        raise DataError(f"{expected.path} is a link to a file that is not there. Restore the file, or remove the link.")
    if found != expected:
        raise DataError(
            f"{expected.path} was {'changed' if found else 'removed'} after the dataset was listed. "
            "Run again, so that it is validated anew."
        )


@contextlib.contextmanager
def named_if_full(path: str) -> Iterator[None]:
    """A write to an open file fails with no name, and the user has to know which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and not error.filename:
            error.filename = path
        raise
