"""Puts the real watcher, launchers and API clients into a simulated world: its clock, its bucket and its network."""

import contextlib
import functools
import json
import logging
import os
import tempfile
import threading
import time
import types
import urllib.parse
from unittest import mock

import requests

from headrace import retries, storage
from tests.support.offline import offline_variables
from tpu_jobs.launchers.cloud import api

_CONTEXT = {"name": "simulated", "context": {"cluster": "c", "user": "u"}}
_KUBECONFIG = {"current-context": "simulated", "contexts": [_CONTEXT], "users": [{"name": "u", "user": {}}]}
_KUBECONFIG["clusters"] = [{"name": "c", "cluster": {"server": "http://127.0.0.1:9"}}]
_connect_once = functools.cache(api.connect)


def _on_this_thread(simulated, real):
    thread = threading.get_ident()
    return lambda *arguments: (simulated if threading.get_ident() == thread else real)(*arguments)


def _google_transport(world):
    def request(session, method, url, data=None, params=(), **_):
        response = requests.Response()
        path, body = urllib.parse.urlsplit(url).path, json.loads(data or "{}")
        response.status_code, answer = world.serve(method, path, dict(params), body)
        response._content, response.request = json.dumps(answer).encode(), types.SimpleNamespace(method=method, url=url)
        return response

    return mock.patch("google.auth.transport.requests.AuthorizedSession.request", request)


def _kubernetes_transport(world):
    def request(client, method, url, body=None, **_):
        parts = urllib.parse.urlsplit(url)
        status, answer = world.serve(method, parts.path, dict(urllib.parse.parse_qsl(parts.query)), body)
        return types.SimpleNamespace(status=status, read=json.dumps(answer).encode)

    return mock.patch("kubernetes.client.rest.RESTClientObject.request", request)


@contextlib.contextmanager
def living_in(world):
    @contextlib.contextmanager
    def lease_held(job):  # in place of its thread, the world renews it
        world.leased_job = job
        try:
            world.advance(world.tick_seconds)
            yield
        finally:
            world.leased_job = None

    journal = logging.Handler()
    journal.emit = lambda record: world.note(record.getMessage())
    is_kubernetes = world.config.compute.launcher == "kubernetes"
    with tempfile.NamedTemporaryFile("w") as kubeconfig, contextlib.ExitStack() as stack:
        print(json.dumps(_KUBECONFIG), file=kubeconfig, flush=True)
        clock = {"time": world.now, "monotonic": world.now, "sleep": world.sleep}
        for patch in (
            (_kubernetes_transport if is_kubernetes else _google_transport)(world),
            mock.patch.dict(os.environ, offline_variables(), KUBECONFIG=kubeconfig.name),
            mock.patch.object(api, "connect", _connect_once),
            mock.patch.multiple(storage, _client=lambda path: world.bucket, write=world.bucket.write),
            mock.patch("tpu_jobs.protocol.job_folder.JobFolder.holding_lease", lease_held),
            mock.patch("tpu_jobs.launchers.sweep.map_in_threads", lambda function, items: [*map(function, items)]),
            mock.patch.multiple(logging.getLogger("tpu_jobs"), handlers=[journal], propagate=False),
            mock.patch.multiple(retries.log, handlers=[journal], propagate=False),
            mock.patch.multiple(time, **{name: _on_this_thread(clock[name], getattr(time, name)) for name in clock}),
        ):
            stack.enter_context(patch)
        stack.callback(logging.getLogger("tpu_jobs").setLevel, logging.getLogger("tpu_jobs").level)
        logging.getLogger("tpu_jobs").setLevel(logging.INFO)
        yield
