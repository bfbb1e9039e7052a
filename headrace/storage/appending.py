"""A file that grows line by line, also in a bucket, where objects cannot be appended to."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from typing import IO

from headrace import storage

# An object may be rewritten about once a second, and a long one should not be sent every time.
_UPLOAD_SECONDS = 2.0
_UPLOAD_BYTES_PER_SECOND = 200_000


class GrowingFile:
    """Starts `path` anew with `content`. On disk each append shows at once; in a bucket, after a short delay."""

    def __init__(self, path: str, content: Iterable[bytes] = ()) -> None:
        self._path = path
        self._uploads = not storage.is_local(path)
        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        with storage.writing(path) as scratch, open(scratch, "w+b") as out:  # `content` may come from the old file
            out.writelines(content)
            size = out.tell()
            if self._uploads:
                out.seek(0)
                shutil.copyfileobj(out, self._file)
        if not self._uploads:
            self._file.close()
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._published_size, self._published_at = size, time.monotonic()

    def append(self, content: bytes) -> None:
        view = memoryview(content)
        with storage.named_if_full(tempfile.gettempdir() if self._uploads else self._path):
            while view:  # a raw write may be short when the disk fills; the next one raises
                view = view[self._file.write(view) or 0 :]
        self.publish_if_due()

    def publish_if_due(self) -> None:
        if time.monotonic() - self._published_at > _UPLOAD_SECONDS + self._published_size / _UPLOAD_BYTES_PER_SECOND:
            self.publish()

    def publish(self) -> None:
        size = self._file.seek(0, os.SEEK_END)
        if self._uploads and size != self._published_size:
            with storage.writing(self._path) as scratch, open(scratch, "wb") as out:
                self._file.seek(0)
                shutil.copyfileobj(self._file, out)
        self._published_size, self._published_at = size, time.monotonic()

    def close(self) -> None:
        self.publish()
        self._file.close()
