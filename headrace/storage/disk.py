"""The local file system."""

import base64
import contextlib
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Collection

import google_crc32c

from headrace.meter import note_share
from headrace.storage.backend import (
    BROKEN_LINK,
    Advice,
    Change,
    File,
    Listing,
    ReadRange,
    named_if_full,
    require_unchanged,
)


def _file(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, f"mtime:{status.st_mtime_ns}")


def _read(path: str, offset: int = 0, most: int | None = None, attempts: int = 5) -> bytes:
    """On NFS, an open file goes stale when another machine replaces it, as a job's hosts do every second."""
    try:
        with open(path, "rb") as file:
            if offset:
                file.seek(offset)
            return file.read(most)
    except OSError as error:
        if error.errno != errno.ESTALE or attempts == 1:
            raise
    return _read(path, offset, most, attempts - 1)


class Disk:
    def list_folder(self, folder: str) -> Listing:
        listing = Listing([], [])
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder or "/") as entries:
            for entry in entries:
                if entry.is_dir():
                    listing.folders.append(entry.name)
                elif file := self.stat(entry.path):
                    listing.files.append(file)
                elif entry.is_symlink():  # listed, or a shard on an unmounted disk would vanish unseen
                    listing.files.append(File(entry.path, 0, BROKEN_LINK))
        return listing

    def stat(self, path: str) -> File | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _file(path, status) if stat.S_ISREG(status.st_mode) else None

    def written_at(self, file: File) -> float:
        return os.stat(file.path).st_mtime

    def checksum(self, file: File) -> str:
        crc = google_crc32c.Checksum()
        with open(file.path, "rb") as stream:
            while content := stream.read(1 << 20):
                crc.update(content)
                note_share(stream.tell() / max(file.size, 1))
        return f"crc32c:{base64.b64encode(crc.digest()).decode()}"

    def read(self, path: str) -> bytes:
        return _read(path)

    def read_from(self, path: str, offset: int, most: int | None) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return _read(path, offset, most)
        return b""

    def range_reader(self, file: File) -> ReadRange:
        def read(offset: int, size: int) -> bytes:
            # Opened for each range: a shuffled run touches more shards than a process may hold open.
            try:
                descriptor = os.open(file.path, os.O_RDONLY)
            except FileNotFoundError:
                require_unchanged(file, None)
                raise
            try:
                content = os.pread(descriptor, max(0, min(size, file.size - offset)), offset)
                require_unchanged(file, _file(file.path, os.fstat(descriptor)))
                return content
            finally:
                os.close(descriptor)

        return read

    def publish(self, scratch: str, path: str) -> None:
        os.replace(scratch, path)

    def create(self, path: str, content: bytes) -> bool:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        scratch = f"{path}.{os.urandom(8).hex()}.tmp"
        try:
            with named_if_full(path), open(scratch, "wb") as out:
                out.write(content)
            os.link(scratch, path)  # unlike O_EXCL, nobody can see the file half written
        except FileExistsError:
            return False
        finally:
            with contextlib.suppress(FileNotFoundError):  # on a full disk, it may never have been made
                os.unlink(scratch)
        return True

    def update(self, path: str, change: Change) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(f"{path}.lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel releases it if this process is killed
            content = change(self.read(path) if self.stat(path) else None)
            with named_if_full(path), open(f"{path}.tmp", "wb") as out:
                out.write(content)
                out.flush()
                os.fsync(out.fileno())
            os.replace(out.name, path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)

    def refuses_workload_identity(self, bucket: str) -> bool:
        return False

    def advice(self, bucket: str, zones: Collection[str]) -> list[Advice]:
        return []

    def wait_out_outages(self, seconds: float) -> None:
        """The kernel does that for a network disk."""
