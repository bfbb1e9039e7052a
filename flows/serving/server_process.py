"""Prefect's API and UI, inside a guard against other web pages. Takes `server` or `temporary`, and a bound socket."""

import asyncio
import os
import signal
import socket
import sys
import threading
from collections.abc import Collection
from urllib.parse import urlsplit

import uvicorn
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_REFUSAL = "This server answers only its own pages. Behind a proxy, start it with PREFECT_UI_API_URL=https://NAME/api\n"


def _replaying(heard: list[Message], receive: Receive) -> Receive:
    """A request's body can be read only once, so each attempt first gets what the earlier ones read."""
    unread = list(heard)

    async def receive_again() -> Message:
        if unread:
            return unread.pop(0)
        message = await receive()
        heard.append(message)
        return message

    return receive_again


async def _is_refused(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> bool:
    """Passes every answer on, except a 503."""
    refused = False

    async def send_unless_refused(message: Message) -> None:
        nonlocal refused
        refused = refused or message.get("status") == 503
        if not refused:
            await send(message)

    try:
        await app(dict(scope), receive, send_unless_refused)  # routing writes into the scope
    except Exception:  # after its 503, the API raises the database's error for the log
        if not refused:
            raise
    return refused


def retrying_when_busy(app: ASGIApp) -> ASGIApp:
    """SQLite refuses a write at once while another is under way. Prefect's client asks again, but its UI does not."""

    async def retrying(scope: Scope, receive: Receive, send: Send) -> None:
        heard: list[Message] = []
        if scope.get("method") in ("POST", "PUT", "PATCH", "DELETE"):
            for pause in _PAUSES_SECONDS:
                if not await _is_refused(app, scope, _replaying(heard, receive), send):
                    return
                await asyncio.sleep(pause)
            receive = _replaying(heard, receive)
        await app(scope, receive, send)

    return retrying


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


def _end_with_standard_input() -> None:
    """Then not even a killed command leaves a server behind."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


def main(kind: str, descriptor: str) -> None:
    threading.Thread(target=_end_with_standard_input, daemon=True).start()
    settings = get_current_settings()
    own_urls = [url for url in (settings.server.ui.api_url, settings.ui_url) if url]
    app = refusing_other_sites(retrying_when_busy(create_app(ephemeral=kind == "temporary", final=True)), own_urls)
    config = uvicorn.Config(app, lifespan="on", log_level=settings.server.logging_level.lower())
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])
