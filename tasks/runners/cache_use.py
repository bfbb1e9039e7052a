"""A note in the cache for each run: the entries that it has used, and whether it is still going.

What holds forgotten documents is noted too, and removed as soon as no live run uses it.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Collection, Iterator

from headrace import storage
from headrace.cache import entries_named_in, watching_entries
from headrace.errors import HeadraceError
from headrace.parallel import map_in_threads, repeating
from headrace.schema import DamagedFileError, Stored, fingerprint
from tasks.runners.stage import StageRunner

_RENEWAL_SECONDS = 20
_LIVE_SECONDS = 180  # which allows for two machines' clocks
_SECONDS_TO_WRITE = 5  # nobody waits longer for storage that is down


class CacheUse(Stored):
    run_dir: str  # empty until the run has its name
    starting_model: str
    entries: tuple[str, ...]
    live_until: float

    @property
    def is_live(self) -> bool:
        return self.live_until > time.time()


def _load(path: str) -> CacheUse | None:
    with contextlib.suppress(DamagedFileError):
        return CacheUse.load_if_present(path)
    return None


def uses_of(cache_dir: str) -> dict[str, CacheUse]:
    """By the note's path."""
    paths = [file.path for file in storage.list_folder(f"{cache_dir}/.users").files if file.name.endswith(".json")]
    return {path: use for path, use in zip(paths, map_in_threads(_load, paths), strict=True) if use}


def note_for_removal(cache_dir: str, paths: Collection[str]) -> None:
    if paths:
        storage.write(f"{cache_dir}/.forgotten/{fingerprint(sorted(paths))}", json.dumps([*paths]).encode())


def remove_noted(cache_dir: str) -> list[str]:
    """Returns the paths that have to wait."""
    waiting = []
    for note in storage.list_folder(f"{cache_dir}/.forgotten").files:
        live = [use for use in uses_of(cache_dir).values() if use.is_live]
        in_use = {name for use in live for name in use.entries}
        paths = json.loads(storage.read_from(note.path, 0) or "[]") if not note.name.startswith(".") else []
        left = [path for path in paths if entries_named_in(path) & in_use]
        for path in {*paths} - {*left}:
            entry = f"{cache_dir}/{min(entries_named_in(path))}"
            storage.remove(f"{entry}/result.json")  # first, so that half an entry counts as none
            storage.remove(entry + path.partition(min(entries_named_in(path)))[2])  # the cache may have been moved
        waiting += left
        if paths and not left:
            storage.remove(note.path)
    return waiting


@contextlib.contextmanager
def noted(runner: StageRunner) -> Iterator[None]:
    path = f"{runner.config.cache_dir}/.users/{os.urandom(8).hex()}.json"
    writing = threading.Lock()
    has_ended = False

    def write() -> None:
        with writing, contextlib.suppress(HeadraceError, OSError):  # a stage meets the same fault, and names it
            use = CacheUse(
                run_dir=runner.config.run_folder.path if runner.is_named else "",
                starting_model=runner.config.model.starting_model,
                entries=tuple(names.copy()),
                live_until=0 if has_ended else time.time() + _LIVE_SECONDS,
            )
            if not has_ended or (use.entries and use.run_dir):
                use.save(path)
            else:
                storage.remove(path)

    def write_without_hanging() -> bool:
        thread = threading.Thread(target=write, daemon=True)
        thread.start()
        thread.join(_SECONDS_TO_WRITE)
        return not thread.is_alive()

    with watching_entries() as names, repeating(_RENEWAL_SECONDS, write, wait_seconds=0):
        try:
            write_without_hanging()
            yield
        finally:
            has_ended = True
            if write_without_hanging():
                with contextlib.suppress(HeadraceError, OSError):  # the next command tries again
                    remove_noted(runner.config.cache_dir)
