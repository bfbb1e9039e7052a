"""A note in the cache for each run: the entries that it has used, and whether it is still going."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from headrace import storage
from headrace.cache import watching_entries
from headrace.errors import HeadraceError
from headrace.parallel import map_in_threads
from headrace.schema import DamagedFileError, Stored
from tasks.runners.stage import StageRunner

_RENEWAL_SECONDS, _LIVE_SECONDS = 20, 180  # the second allows for two machines' clocks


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
    path, done = f"{runner.config.cache_dir}/.users/{os.urandom(8).hex()}.json", threading.Event()

    begun = threading.Event()

    def write(live_until: float) -> None:
        config = runner.config
        run_dir = config.run_folder.path if runner.is_named else ""
        use = CacheUse(
            run_dir=run_dir, starting_model=config.model.starting_model, entries=(*names.copy(),), live_until=live_until
        )
        with contextlib.suppress(HeadraceError, OSError):  # a stage meets the same fault, and names it
            if live_until or (names and run_dir):
                use.save(path)
            else:
                storage.remove(path)

    def keep_renewing() -> None:
        write(time.time() + _LIVE_SECONDS)
        begun.set()
        while not done.wait(_RENEWAL_SECONDS):
            write(time.time() + _LIVE_SECONDS)
        write(0)

    with watching_entries() as names:
        (renewing := threading.Thread(target=keep_renewing, daemon=True)).start()
        try:
            begun.wait(_RENEWAL_SECONDS / 4)  # but not for storage that is down
            yield
        finally:
            done.set()
            renewing.join(_RENEWAL_SECONDS / 4)
