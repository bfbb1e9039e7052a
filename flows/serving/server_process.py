"""Prefect's API and UI, inside a guard against other web pages. Takes `server` or `temporary`, and a bound socket."""

import asyncio
import os
import signal
import socket
import sys
import threading

import uvicorn
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flows.serving.origins import proxy_urls, refusing_other_sites

_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)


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


def _end_with_standard_input() -> None:
    """Then not even a killed command leaves a server behind."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


def main(kind: str, descriptor: str) -> None:
    threading.Thread(target=_end_with_standard_input, daemon=True).start()
    settings = get_current_settings()
    app = retrying_when_busy(create_app(ephemeral=kind == "temporary", final=True))
    if kind == "server":
        from flows.serving.reports import with_reports  # a command waits for its temporary server

        app = with_reports(app)
    app = refusing_other_sites(app, proxy_urls())
    config = uvicorn.Config(app, lifespan="on", log_level=settings.server.logging_level.lower())
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])
