"""A file that grows line by line, also in a bucket, where objects cannot be appended to."""

import os
import shutil
import tempfile
import time

from headrace import storage

# An object may be rewritten about once a second, and a long one should not be sent every time.
_UPLOAD_SECONDS = 2.0
_UPLOAD_BYTES_PER_SECOND = 200_000


class GrowingFile:
    """Starts `path` anew with `content`. On disk each append shows at once; in a bucket, after a short delay."""

    def __init__(self, path: str, content: bytes = b"") -> None:
        self._path = path
        self._remote = storage.in_bucket(path)
        storage.write(path, content)
        self._file = tempfile.TemporaryFile(buffering=0) if self._remote else open(path, "ab", buffering=0)  # noqa: SIM115
        if self._remote:
            self._file.write(content)
        self._published_size, self._published_at = len(content), time.monotonic()

    def append(self, content: bytes) -> None:
        view = memoryview(content)
        while view:  # a raw write may be short when the disk fills; the next one raises
            view = view[self._file.write(view) or 0 :]
        self.publish_if_due()

    def publish_if_due(self) -> None:
        if time.monotonic() - self._published_at > _UPLOAD_SECONDS + self._published_size / _UPLOAD_BYTES_PER_SECOND:
            self.publish()

    def publish(self) -> None:
        size = self._file.seek(0, os.SEEK_END)
        if self._remote and size != self._published_size:
            with storage.writing(self._path) as scratch, open(scratch, "wb") as out:
                self._file.seek(0)
                shutil.copyfileobj(self._file, out)
        self._published_size, self._published_at = size, time.monotonic()

    def close(self) -> None:
        self.publish()
        self._file.close()
