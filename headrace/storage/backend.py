"""What a place that holds files must be able to do."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from headrace.errors import DataError

# (offset, size) to bytes; fewer than `size` only at the end of the file.
ReadRange = Callable[[int, int], bytes]
# A file's content, or None if it is absent, to its new content.
Change = Callable[[bytes | None], bytes]

BROKEN_LINK = "broken link"  # as a stamp


class File(NamedTuple):
    path: str
    size: int
    stamp: str  # free to get and changes with the content: CRC32C in a bucket, modification time on disk

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Listing(NamedTuple):
    files: list[File]
    folders: list[str]  # names


class Backend(Protocol):
    def list_folder(self, folder: str) -> Listing: ...
    def stat(self, path: str) -> File | None: ...
    def read(self, path: str) -> bytes: ...
    def read_from(self, path: str, offset: int) -> bytes: ...
    def range_reader(self, file: File) -> ReadRange: ...
    def publish(self, scratch: str, path: str) -> None: ...
    def create(self, path: str, content: bytes) -> bool: ...
    def update(self, path: str, change: Change) -> None: ...
    def remove(self, path: str) -> None: ...


def require_unchanged(expected: File, found: File | None) -> None:
    if expected.stamp == BROKEN_LINK:
        raise DataError(f"{expected.path} is a link to a file that is not there. Restore the file, or remove the link.")
    if found != expected:
        raise DataError(
            f"{expected.path} was {'changed' if found else 'removed'} after the dataset was listed. "
            "Run again, so that it is validated anew."
        )
