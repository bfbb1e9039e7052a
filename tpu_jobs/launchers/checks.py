"""What `headrace doctor` finds out about one thing that a run needs."""

from collections.abc import Callable
from typing import NamedTuple

from headrace.errors import HeadraceError


class Check(NamedTuple):
    name: str
    ok: bool | None  # None: it cannot be told, or it is only advice
    detail: str = ""
    fix: str = ""


def checked(name: str, action: Callable[[], object], fix: str = "") -> Check:
    """It misses if the action raises. Without a `fix`, the error names its own."""
    try:
        action()
    except (HeadraceError, OSError) as error:
        return Check(name, False, str(error), fix) if fix else Check(name, False, "", str(error))
    return Check(name, True)
