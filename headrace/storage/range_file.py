"""A file object over ranged reads, for libraries that want one. They get our retries and stamp checks."""

import io
from typing import Any

from headrace.storage.backend import ReadRange


class RangeFile(io.RawIOBase):
    def __init__(self, read: ReadRange, size: int) -> None:
        self._read, self._size, self._offset = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        content = self._read(self._offset, size if size >= 0 else self._size)
        self._offset += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
