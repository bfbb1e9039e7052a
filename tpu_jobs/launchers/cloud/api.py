"""Calls to Google's APIs, with a time limit, bounded retries and errors that say what to do."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import google.auth
import requests
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession

from headrace import retries
from headrace.errors import HeadraceError, SettingsError, TransientError
from headrace.storage.gcs import NO_CREDENTIALS, is_failed_refresh
from tpu_jobs.launchers.cloud.failures import SliceStatus, classify
from tpu_jobs.launchers.cloud.slices import SCOPES

_TIMEOUT_SECONDS = 30


def endpoint(service: str) -> str:
    """gcloud's own variable names another one, such as a private endpoint."""
    named = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service.upper()}", f"https://{service}.googleapis.com")
    return "/".join(named.split("/")[:3])


def reason(error: exceptions.GoogleAPICallError) -> str:
    return re.sub(r"^[A-Z]+ http\S+ ", "", str(error.message)).rstrip(".")


def _classify_error(error: exceptions.GoogleAPICallError) -> SliceStatus:
    return classify("error", f"HTTP {int(error.code or 0)}: {reason(error)}")


def refusal_of(error: exceptions.GoogleAPICallError) -> SliceStatus:
    """Of a request for a slice. Another zone may take it, unless the credentials are bad or the slice is there."""
    if isinstance(error, exceptions.Unauthorized | exceptions.Conflict):
        raise error
    return _classify_error(error)


def as_sent(message: Any) -> dict[str, Any]:
    text = type(message).to_json(message, use_integers_for_enums=False, always_print_fields_with_no_presence=False)
    return {"type": type(message).__name__, "body": json.loads(text)}


def _is_transient(error: BaseException, creates: bool) -> bool:
    if isinstance(error, exceptions.GoogleAPICallError):
        # Words about quota or capacity refuse a zone only when a slice was asked for.
        by_code = classify("error", f"HTTP {int(error.code or 0)}:")
        return _classify_error(error).state == "busy" or (by_code.state == "busy" and not creates)
    return isinstance(error, requests.RequestException | exceptions.RetryError) or is_failed_refresh(error)


@contextlib.contextmanager
def translating_errors(project: str) -> Iterator[None]:
    try:
        yield
    except (GoogleAuthError, exceptions.Unauthorized) as error:
        raise HeadraceError(NO_CREDENTIALS.format(f"the project {project}")) from error
    except exceptions.Forbidden as error:
        raise HeadraceError(
            f"No permission in the project {project}: {reason(error)}. docs/tpu.md lists the APIs and roles needed."
        ) from error
    except exceptions.GoogleAPICallError as error:
        raise SettingsError(f"Google Cloud refused the request: {reason(error)}.") from error


def _credentials(service: str) -> Any:
    """None for the default ones. A token is never sent unencrypted."""
    return AnonymousCredentials() if endpoint(service).startswith("http://") else None  # type: ignore[no-untyped-call]


def connect(client: Any, service: str) -> Any:
    return client(
        transport="rest", credentials=_credentials(service), client_options={"api_endpoint": endpoint(service)}
    )


@retries.with_backoff(attempts=5).wraps
def call(method: Callable[..., Any], request: Any, creates: bool = False) -> Any:
    """One client retries nothing, and the other for ten minutes. Every request of ours is safe to repeat."""
    try:
        answer = method(request=request, retry=None, timeout=_TIMEOUT_SECONDS)
        return [*answer] if hasattr(answer, "pages") else answer
    except Exception as error:
        if _is_transient(error, creates):
            raise TransientError(f"Google Cloud keeps failing: {error}") from error
        raise


def fetch(service: str, path: str, body: object = None) -> Any:
    """A question to an API for which Headrace has no client: a GET, or with a `body` a POST."""

    def send(request: object, retry: None, timeout: float) -> Any:
        credentials = _credentials(service) or google.auth.default(SCOPES)[0]
        session: requests.Session = AuthorizedSession(credentials)  # type: ignore[no-untyped-call]
        answer = session.request("POST" if body else "GET", f"{endpoint(service)}/{path}", json=body, timeout=timeout)
        if not answer.ok:
            raise exceptions.from_http_response(answer)  # type: ignore[no-untyped-call]
        return answer.json()

    return call(send, body)


def find(method: Callable[..., Any], request: Any) -> Any:
    """None if there is no such resource."""
    with contextlib.suppress(exceptions.NotFound):
        return call(method, request)
