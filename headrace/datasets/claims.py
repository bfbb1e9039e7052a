"""Lets one process at a time write a dataset, and clears what a killed one left."""

import contextlib
import json
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from headrace import storage
from headrace.errors import HeadraceError, SettingsError
from headrace.parallel import repeating
from headrace.schema import fingerprint
from headrace.storage.scratch import held_folder

_RENEWAL_SECONDS, _ABANDONED_SECONDS = 10, 120


def _taken(folder: str) -> SettingsError:
    return SettingsError(f"Another command is writing {folder}. Wait for it, or give another name or version.")


@contextlib.contextmanager
def scratch_folder(root: str, folder: str, wait: bool) -> Iterator[str]:
    """Empty, and on this machine held by nobody else who writes `folder`."""
    # Under the root where possible, so that finishing is a rename.
    parent = Path(root if storage.is_local(root) else tempfile.gettempdir())
    made = [each for each in (parent, *parent.parents) if not each.exists()]
    try:
        with contextlib.ExitStack() as stack:
            try:
                scratch = stack.enter_context(held_folder(parent, fingerprint(folder.removeprefix(str(parent))), wait))
            except BlockingIOError as error:
                raise _taken(folder) from error
            with storage.named_if_full(str(parent)):
                yield scratch
    finally:
        with contextlib.suppress(OSError):  # they stay once they hold something
            for each in made:
                each.rmdir()


@contextlib.contextmanager
def claimed(folder: str, wait: bool) -> Iterator[Callable[[], None]]:
    """Against other machines, for which a bucket has no locks. It gives a check that the claim still holds."""
    if storage.is_local(folder):
        yield lambda: None
        return
    path = f"{folder}/.writing"
    host = socket.gethostname()

    def renewed(content: bytes | None) -> bytes:
        # The scratch folder's lock proves that an earlier claim of this machine is a dead one's.
        holder, at = json.loads(content) if content else (host, 0)
        if holder != host and time.time() - at < _ABANDONED_SECONDS:
            raise _taken(folder)
        return json.dumps([host, time.time()]).encode()

    def require_own() -> None:
        if json.loads(storage.read_from(path, 0) or b"[null]")[0] != host:
            raise _taken(folder)

    deadline = time.monotonic() + (2 * _ABANDONED_SECONDS if wait else 0)
    while True:
        try:
            storage.update(path, renewed)
            break
        except SettingsError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(1)
    try:
        with repeating(_RENEWAL_SECONDS, lambda: storage.update(path, renewed)):
            yield require_own
    finally:
        with contextlib.suppress(HeadraceError):
            require_own()
            storage.remove(path)
