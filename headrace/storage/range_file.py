"""A file object over ranged reads, for libraries that want one. They get our retries and stamp checks."""

from fsspec.spec import AbstractBufferedFile

from headrace.storage.backend import ReadRange


class RangeFile(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, read: ReadRange, size: int) -> None:
        super().__init__(fs=None, path="", cache_type="none", size=size)
        self._read = read

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._read(start, end - start)
