"""Keeps in the cache a copy of a shard that cannot be read in small pieces as it is."""

from collections.abc import Callable

from headrace import storage
from headrace.cache import Cache, CacheEntry
from headrace.formats.interface import Damage
from headrace.schema import Stored
from headrace.storage import File

Rewrite = Callable[[File, str], Damage | None]  # fills a scratch file, and returns the part that it could not copy


class _Copy(Stored):
    file: File
    lost: Damage | None


def copy_entry(file: File, cache: Cache, *contents: object) -> CacheEntry:
    return cache.entry("copies", 1, file, *filter(None, [storage.change_time(file)]), *contents)


def cache_of(copy: File) -> Cache:
    return Cache(copy.path.rsplit("/", 3)[0])


def seekable_copy(file: File, cache: Cache, suffix: str, rewrite: Rewrite) -> tuple[File, Damage | None]:
    entry = copy_entry(file, cache)
    copy = entry.load(_Copy)
    if not copy or copy.file != storage.stat(copy.file.path):
        path = entry.unused_path("shard", suffix)
        with storage.writing(path) as scratch:
            lost = rewrite(file, scratch)
        copy = _Copy.model_validate({"file": storage.stat(path), "lost": lost})
        entry.save(copy)
    return copy.file, copy.lost
