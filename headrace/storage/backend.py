"""The kinds of storage, what each can do, and what its client has to offer."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from headrace.errors import DataError

# (offset, size) to bytes; fewer than `size` only at the end of the file.
ReadRange = Callable[[int, int], bytes]
# A file's content, or None if it is absent, to its new content.
Change = Callable[[bytes | None], bytes]

BROKEN_LINK = "broken link"  # as a stamp


class Backend(NamedTuple):
    """A kind of storage. Asking what it can do loads no client."""

    prefix: str  # of its paths
    client: str  # as `module:class`, imported on first use
    is_local: bool  # the operating system can open, rename, link, lock and append to its files
    has_latency: bool  # a request takes so long that many at once, and large ones, pay
    stamp_is_checksum: bool  # so `checksum` reads nothing
    link_prefix: str  # in place of `prefix`, for a browser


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
)
OBJECT_STORES = (GCS,)


class File(NamedTuple):
    """A file on disk or in a bucket."""

    path: str
    size: int
    stamp: str  # free to get and changes with the content: CRC32C in Cloud Storage, modification time on disk

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Listing(NamedTuple):
    files: list[File]
    folders: list[str]  # names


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

    def wait_out_outages(self, seconds: float) -> None: ...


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
