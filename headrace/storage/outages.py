"""Lets a process wait out an outage of Cloud Storage, where gcsfs alone gives up after half a minute."""

import asyncio
import logging
import math
import time
from typing import Any

import fsspec
import gcsfs.core
from gcsfs.retry import is_retriable
from google.auth.exceptions import RefreshError, TransportError

log = logging.getLogger(__name__)


# What goes wrong with Google's default credentials.


NO_CREDENTIALS = (
    "No valid Google Cloud credentials for {}. Run `gcloud auth application-default login`, "
    "or set GOOGLE_APPLICATION_CREDENTIALS."
)


def is_failed_refresh(error: BaseException) -> bool:
    """The credentials may be fine: it is the token's server that did not answer."""
    if isinstance(error, RefreshError):
        return bool(error.retryable) or isinstance(error.__cause__, TransportError)
    return isinstance(error, TransportError)


_SECONDS_BETWEEN_WARNINGS = 120


def _may_pass(error: Exception) -> bool:
    if is_failed_refresh(error) or isinstance(error, TimeoutError | ConnectionError):
        return True
    return is_retriable(error) and not isinstance(error, RefreshError) and getattr(error, "code", None) != 401


class PatientFileSystem(gcsfs.core.GCSFileSystem):  # type: ignore[misc]
    patience_seconds, _warned_at = 0.0, -math.inf

    async def _request(self, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + self.patience_seconds
        while True:
            try:
                return await super()._request(*args, **kwargs)
            except Exception as error:
                if not _may_pass(error) or time.monotonic() >= deadline:
                    raise
                if time.monotonic() > self._warned_at + _SECONDS_BETWEEN_WARNINGS:
                    self._warned_at = time.monotonic()
                    log.warning("Cloud Storage is failing, and is waited for: %r", error)
            await asyncio.sleep(1)


def wait_out_outages(seconds: float) -> None:
    """For every request of this process, Orbax's too."""
    PatientFileSystem.patience_seconds = seconds
    for protocol in ("gs", "gcs"):
        fsspec.register_implementation(protocol, PatientFileSystem, clobber=True)
