"""Shows a browser the runs' reports and their models' histories, and no other file.

A link is `/reports/<flow run>/<path>`. The flow run tells which output folder the path starts in, so a link holds no
path of this machine, and the pages' links to each other work as they do on disk.
"""

import base64
import contextlib
import hmac
import re
import socket
import threading
from collections.abc import Iterator
from uuid import UUID

import httpx
import uvicorn
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from flows.serving.liveness import impatient_client
from flows.serving.origins import proxy_urls, refusing_other_sites
from headrace import storage
from headrace.errors import HeadraceError
from tasks.runners.prefect_runner import FOLDER_LABEL

_NOT_A_PAGE = (
    "There is no such report. Its run may not have ended, have been pruned, or lie on another machine's disk.\n"
)
_PREFIX = "/reports/"
_NAME = r"(?!\.\.?/)[^/\x00]+"
_LINK = re.compile(
    rf"{_PREFIX}(?P<flow_run>[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}})/"
    rf"(?P<page>{_NAME}/report\.html|\.registry/{_NAME}/history\.html)"
)
_START_OF_A_PAGE = b"<!doctype html>"
# The pages have no script, and may share their origin with Prefect's API.
_HEADERS = {
    "content-security-policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'",
    "cache-control": "no-store",
}


def _knows_the_password(headers: Headers) -> bool:
    """Of the Prefect server, if it has one."""
    password = get_current_settings().api.auth_string
    expected = b"Basic " + base64.b64encode(password.get_secret_value().encode()) if password else b""
    return not password or hmac.compare_digest(headers.get("authorization", "").encode(), expected)


def _read(flow_run: str, page: str) -> bytes | None:
    try:
        with impatient_client() as client:
            folder = client.read_flow_run(UUID(flow_run)).labels.get(FOLDER_LABEL)
        content = storage.read(f"{str(folder).rpartition('/')[0]}/{page}") if folder else b""
    except (ObjectNotFound, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    return content if content.startswith(_START_OF_A_PAGE) else None  # as a link to some other file does not


def _answer(scope: Scope) -> Response:
    if not _knows_the_password(Headers(scope=scope)):
        asking = {"www-authenticate": 'Basic realm="Prefect", charset="UTF-8"'}
        return PlainTextResponse("Give the Prefect server's user and password.\n", 401, asking)
    link = _LINK.fullmatch(scope["path"]) if scope["method"] in ("GET", "HEAD") else None
    try:
        content = _read(link["flow_run"], link["page"]) if link else None
    except (HeadraceError, OSError, httpx.HTTPError) as error:
        return PlainTextResponse(f"The report cannot be read now: {error}\n", 502)
    return HTMLResponse(content, headers=_HEADERS) if content else PlainTextResponse(_NOT_A_PAGE, 404)


def with_reports(app: ASGIApp) -> ASGIApp:
    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        is_ours = scope["type"] == "http" and scope["path"].startswith(_PREFIX)
        await (await run_in_threadpool(_answer, scope) if is_ours else app)(scope, receive, send)

    return routed


@contextlib.contextmanager
def reports_server(first_port: int) -> Iterator[str]:
    """Only the reports, beside somebody else's Prefect server, which may have that port. Gives its own URL."""

    def bound(port: int) -> socket.socket | None:
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", port))
        return None

    listener = next(filter(None, map(bound, [*range(first_port, 1 << 16), 0])))
    app = refusing_other_sites(with_reports(PlainTextResponse(_NOT_A_PAGE, 404)), proxy_urls())
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False))
    with listener:
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
