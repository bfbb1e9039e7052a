"""Keeps other web pages from using a server of ours through the user's browser."""

import os
from collections.abc import Collection
from urllib.parse import urlsplit

from prefect.settings import get_current_settings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_REFUSAL = "This server answers only its own pages. Behind a proxy, start it with PREFECT_UI_API_URL=https://NAME/api\n"


def _name_and_port(host: str) -> tuple[str, str]:
    name, colon, port = host.lower().rpartition(":")
    return (name, f":{port}") if colon and port.isdecimal() else (host.lower(), "")


def _is_foreign(headers: Headers, own_urls: Collection[str]) -> bool:
    """A browser lets any page send requests to loopback. `Origin` then names that page, or `Host` does, if the page's
    own name was pointed at 127.0.0.1. Programs send no `Origin`."""
    name, port = _name_and_port(headers.get("host", ""))
    own = [urlsplit(url.lower()) for url in own_urls if "://" in url]
    names = {*_LOOPBACK, *(_name_and_port(each.netloc)[0] for each in own)}
    origins = {*(f"http://{each}{port}" for each in _LOOPBACK), *(f"{each.scheme}://{each.netloc}" for each in own)}
    return name not in names or any(origin not in origins for origin in headers.getlist("origin"))


def refusing_other_sites(app: ASGIApp, own_urls: Collection[str]) -> ASGIApp:
    """`own_urls` are where a proxy offers this server."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframeable(message: Message) -> None:
            if message["type"] == "http.response.start":  # or a page could lay its own buttons over the UI's
                message["headers"] = [*message.get("headers", ()), (b"x-frame-options", b"SAMEORIGIN")]
            await send(message)

        if scope["type"] == "lifespan" or not _is_foreign(Headers(scope=scope), own_urls):
            await app(scope, receive, send_unframeable)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse(_REFUSAL, 403)(scope, receive, send)

    return guarded


def proxy_urls() -> list[str]:
    settings = get_current_settings()
    return [url for url in (settings.server.ui.api_url, settings.ui_url, os.environ.get("HEADRACE_REPORTS_URL")) if url]
