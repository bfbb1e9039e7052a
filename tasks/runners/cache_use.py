"""A note in the cache for each run: the entries that it has used, and whether it is still going."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from headrace import storage
from headrace.cache import watching_entries
from headrace.errors import HeadraceError
from headrace.parallel import map_in_threads, repeating
from headrace.schema import DamagedFileError, Stored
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

    def write_without_hanging() -> None:
        thread = threading.Thread(target=write, daemon=True)
        thread.start()
        thread.join(_SECONDS_TO_WRITE)

    with watching_entries() as names, repeating(_RENEWAL_SECONDS, write, wait_seconds=0):
        try:
            write_without_hanging()
            yield
        finally:
            has_ended = True
            write_without_hanging()
