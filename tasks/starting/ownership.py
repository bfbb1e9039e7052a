"""One command at a time works in a run's folder. A second one waits, so that stopping it leaves the first alone."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator

import psutil

from headrace import storage
from headrace.errors import HeadraceError, SettingsError
from headrace.parallel import repeating
from headrace.schema import DamagedFileError, Stored
from tpu_jobs.watching.watcher import raise_if_interrupted

log = logging.getLogger(__name__)

_RENEWAL_SECONDS, _ABANDONED_SECONDS, _POLL_SECONDS = 10, 45, 1
_HELD_HERE: set[str] = set()


class Owner(Stored):
    token: str
    machine: str
    process: int
    renewed_at: float
    work: str  # a fingerprint of its settings
    start: str  # the same for a flow run that is resumed or retried

    @property
    def is_alive(self) -> bool:
        if time.time() - self.renewed_at > _ABANDONED_SECONDS:
            return False
        if self.machine != socket.gethostname():
            return True
        if self.process == os.getpid():
            return self.token in _HELD_HERE
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process).status() != psutil.STATUS_ZOMBIE
        return False


class _Taken(Exception):
    def __init__(self, owner: Owner) -> None:
        self.owner = owner


def _path(folder: str) -> str:
    return f"{folder}/.owner"


def _living(content: bytes | None) -> Owner | None:
    with contextlib.suppress(DamagedFileError):
        owner = Owner.parse(content or b"", "")
        return owner if owner.is_alive else None
    return None


def owner_of(folder: str) -> Owner | None:
    return _living(storage.read_from(_path(folder), 0))


def _take(folder: str, me: Owner) -> Owner | None:
    """Takes or renews it, unless there is another owner, which is returned."""

    def renewed(content: bytes | None) -> bytes:
        owner = _living(content)
        if owner and owner.token != me.token:
            raise _Taken(owner)
        return me.replace(renewed_at=time.time()).model_dump_json().encode()

    try:
        with contextlib.suppress(HeadraceError, OSError):  # a stage meets the same fault, and names it
            storage.update(_path(folder), renewed)
    except _Taken as taken:
        return taken.owner
    return None


def _wait_and_take(folder: str, me: Owner) -> Owner | None:
    waited_for = None
    while owner := _take(folder, me):
        if owner.work != me.work and owner.start != me.start:
            raise SettingsError(
                f"{folder} has a live job with other settings. "
                "Wait for it, stop it with `headrace cancel`, or choose another run_name."
            )
        if not waited_for:
            log.info("%s", f"Waiting for the command on {owner.machine} that is already working in {folder}.")
        waited_for = owner
        raise_if_interrupted()
        time.sleep(_POLL_SECONDS)
    return waited_for


@contextlib.contextmanager
def owning(folder: str, work: str = "", start: str = "") -> Iterator[Owner | None]:
    """Gives the owner that it had to wait for, if any. One with other `work` is not waited for, and refuses it."""
    token = os.urandom(8).hex()
    me = Owner(token=token, machine=socket.gethostname(), process=os.getpid(), renewed_at=0, work=work, start=start)
    _HELD_HERE.add(token)
    try:
        waited_for = _wait_and_take(folder, me)
        with repeating(_RENEWAL_SECONDS, lambda: _take(folder, me)):
            yield waited_for
    finally:
        try:
            with contextlib.suppress(HeadraceError, OSError):
                if token.encode() in storage.read_from(_path(folder), 0):
                    storage.remove(_path(folder))
        finally:
            _HELD_HERE.discard(token)
