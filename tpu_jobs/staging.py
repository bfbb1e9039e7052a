"""Storage that Orbax and JAX cannot open themselves. Each host's part of a checkpoint passes through its own disk."""

import contextlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import fsspec
import jax

from headrace import storage
from headrace.parallel import map_in_threads
from headrace.run_folder import stored_checksums
from headrace.storage.scratch import temporary_folder

Region = tuple[slice, ...]  # of an array; a dimension that it leaves out is whole

_DOWNLOADS_AT_ONCE = 8  # each in several pieces


def zarr_layout(array_folder: str) -> tuple[list[int], list[int]]:
    """The array's shape, and a chunk's."""
    described = json.loads(storage.read(f"{array_folder}/.zarray"))
    return described["shape"], described["chunks"]


def _files_that_hold(folder: str, regions: Iterable[Region]) -> list[storage.File]:
    shape, chunk = zarr_layout(folder)

    def overlaps(name: str, region: Region) -> bool:
        spans = (range(size)[part] for size, part in zip(shape, region, strict=False))
        places = zip(map(int, name.split(".")), chunk, spans, strict=False)
        return all(at * size < span.stop and span.start < (at + 1) * size for at, size, span in places)

    files = storage.list_folder(folder).files
    return [x for x in files if not re.fullmatch(r"[\d.]+", x.name) or any(overlaps(x.name, each) for each in regions)]


@contextlib.contextmanager
def readable(item: str, wanted: Mapping[str, list[Region]]) -> Iterator[str]:
    """A checkpoint's item, or else a local copy that holds these regions of its arrays."""
    if storage.is_native(item):
        yield item
        return
    parts = map_in_threads(lambda name: _files_that_hold(f"{item}/{name}", wanted[name]), [*wanted])
    files = [*storage.list_folder(item).files, *(file for part in parts for file in part)]
    checksums = stored_checksums(item.rpartition("/")[0])
    with temporary_folder() as scratch:

        def download(file: storage.File) -> None:
            storage.download(file, scratch + file.path.removeprefix(item), checksums.get(file.path))

        map_in_threads(download, files, _DOWNLOADS_AT_ONCE)
        yield scratch


def upload(folder: str, to: str) -> None:
    def send(file: storage.File) -> None:
        storage.publish(file.path, to + file.path.removeprefix(folder))
        if os.path.dirname(file.path) != folder:  # Orbax still needs its own files at the top
            os.unlink(file.path)

    map_in_threads(send, [*storage.files_under(folder)])


class _Upload(io.BytesIO):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def __exit__(self, error_type: object, *_: object) -> None:
        if not error_type:
            storage.write(self._path, self.getvalue())


class _WholeFiles(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """All that JAX's cache asks of a file system."""

    def exists(self, path: str, **_: Any) -> bool:
        return storage.stat(path) is not None

    def open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        return _Upload(path) if "w" in mode else io.BytesIO(storage.read(path))


def keep_compilations_in(folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    if not storage.is_local(folder):  # XLA would open a GPU's tuning results there itself, and knows no bucket
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if not storage.is_native(folder):
        fsspec.register_implementation(folder.partition("://")[0], _WholeFiles, clobber=True)
