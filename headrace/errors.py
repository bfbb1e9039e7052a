"""The errors that a user is expected to meet. Each message names the cause and the fix."""

import contextvars

IS_IN_A_FORM = contextvars.ContextVar("is_in_a_form", default=False)  # as opposed to a command
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


class HeadraceError(Exception):
    """A failure that needs no traceback to be understood."""

    exit_code = 1


class SettingsError(HeadraceError):
    """A setting is wrong, or names something that does not exist. Never retried."""

    exit_code = 2


class DataError(HeadraceError):
    """The data is damaged, incomplete or not what was validated. Never retried."""

    exit_code = 3


class TransientError(HeadraceError):
    """Storage or the network failed in a way that may pass. Worth a retry."""


def in_words(error: BaseException) -> str | None:
    """What to tell a user, or None for an error that shows a fault of the program."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
    return str(error) if isinstance(error, HeadraceError) else None


def how_to_install(extra: str) -> str:
    commands = f"pip install 'headrace[{extra}]', or in a checkout, make install EXTRAS={extra}"
    return f"Install Headrace's `{extra}` extra: {commands}"


def option(name: str) -> str:
    """As the user gives it: a command's flag, or a field of a flow's form."""
    return f"`{name}`" if IS_IN_A_FORM.get() else f"--{name}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: list[str], most: int = 12) -> str:
    """Joins names for a message, so that 10,000 of them still make one line."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + more


def printable(text: str) -> str:
    """Spells out the control characters of a file's name or a document, which a terminal would obey."""
    return text.translate(_ESCAPES)
