"""The servers that Headrace starts answer their own pages and programs, and no other web page."""

import contextlib

import httpx
import psutil
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from flows.serving.origins import refusing_other_sites
from tests.support.commands import Started
from tests.support.prefect_server import PrefectApi

PROXY = "https://prefect.example.com"


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:4200", None, 200),
        ("127.0.0.1:4200", "http://127.0.0.1:4200", 200),
        ("127.0.0.1:4200", "http://localhost:4200", 200),
        ("[::1]:4200", "http://[::1]:4200", 200),
        ("127.0.0.1:4200", PROXY, 200),
        ("Prefect.example.com:443", PROXY, 200),
        ("127.0.0.1:4200", "https://other.example", 403),
        ("127.0.0.1:4200", "http://127.0.0.1:8000", 403),
        ("127.0.0.1:4200", "http://127.0.0.1:4200.other.example", 403),
        ("127.0.0.1:4200", "http://prefect.example.com", 403),
        ("127.0.0.1:4200", "null", 403),
        ("other.example:4200", None, 403),
        ("other.example:4200", "http://other.example:4200", 403),
        ("localhost.other.example", None, 403),
        ("", None, 403),
    ],
)
def test_only_its_own_names_and_its_proxy_s_are_answered(host, origin, status):
    app = Starlette(routes=[Route("/", lambda _: PlainTextResponse("ok"))])
    client = TestClient(refusing_other_sites(app, [f"{PROXY}/api", "/api"]))
    answer = client.get("/", headers={"host": host} | ({"origin": origin} if origin else {}))
    assert answer.status_code == status and (status == 403 or answer.headers["x-frame-options"] == "SAMEORIGIN")


@pytest.mark.drill
def test_the_temporary_server_of_a_command_is_guarded_too_and_ends_with_it(micro, tmp_path):
    def its_server():
        for process in command.family():
            with contextlib.suppress(psutil.Error):
                for each in process.net_connections():
                    if each.status == psutil.CONN_LISTEN:
                        return process, PrefectApi(each.laddr.port)

    with Started("run", "tiny", **micro, steps=10**6, env={"PREFECT_HOME": str(tmp_path)}) as command:
        process, api = command.wait_for(its_server, 0.5)
        api.assert_refuses_other_sites()
        assert httpx.get(f"{api.url}/health").is_success
        command.wait_for(command.trainers, 0.5)
        command.process.terminate()
        assert command.finish().refused(1)["status"] == "cancelled"
    psutil.wait_procs([process], 30)
    assert not api.is_up()
