"""Local folders that are removed after use, or by the next process if their holder is killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def _locked(scratch: Path, wait: bool) -> int:
    """The kernel releases the lock if this process is killed."""
    while True:
        scratch.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_held:
            lock = os.open(scratch, os.O_RDONLY)
            unless_held.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.path.samestat(os.fstat(lock), scratch.stat()):  # its last holder may have removed it just now
                unless_held.pop_all()
                return lock


def _clear_abandoned(parent: Path) -> None:
    for scratch in parent.glob(".incomplete-*"):
        with contextlib.suppress(OSError):
            lock = _locked(scratch, wait=False)
            shutil.rmtree(scratch, ignore_errors=True)
            os.close(lock)


@contextlib.contextmanager
def held_folder(parent: Path, name: str, wait: bool) -> Iterator[str]:
    """Empty. Without `wait`, it raises BlockingIOError if another process holds it."""
    _clear_abandoned(parent)
    lock = _locked(scratch := parent / f".incomplete-{name}", wait)
    try:
        yield str(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os.close(lock)


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """That only this user can read."""
    with held_folder(Path(tempfile.gettempdir()), os.urandom(8).hex(), wait=True) as held:
        yield tempfile.mkdtemp(dir=held)
