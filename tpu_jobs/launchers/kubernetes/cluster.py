"""Calls to a cluster's API server, with a time limit, bounded retries and errors that say what to do."""

import json
import os
import pathlib
from typing import Any

import tenacity
import urllib3
import yaml

from configs.cloud import CloudOptions
from headrace.errors import HeadraceError, SettingsError, TransientError

_TIMEOUT_SECONDS = 30
_IN_CLUSTER = "in-cluster"
_OWN_NAMESPACE = pathlib.Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_HOW_TO_CONNECT = "Run `gcloud container clusters get-credentials CLUSTER`, or set KUBECONFIG or kube_context."


class Refused(HeadraceError):
    def __init__(self, status: int, message: str) -> None:
        advice = {401: f" {_HOW_TO_CONNECT}", 403: " docs/kubernetes.md lists the permissions needed."}.get(status, "")
        super().__init__(f"The cluster refused the request: {message.rstrip('.')}.{advice}")
        self.status = status


def _library() -> Any:
    try:
        import kubernetes
    except ImportError as error:
        raise SettingsError("launcher=kubernetes needs Headrace's `kubernetes` extra.") from error
    return kubernetes


def _kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")


def place_of(options: CloudOptions) -> str:
    """`context/namespace`. It is stored with the job, which stays where it is if the current context changes."""
    config, has_file = _library().config, any(map(os.path.exists, _kubeconfig().split(os.pathsep)))
    if "KUBERNETES_SERVICE_HOST" in os.environ and not has_file and not options.kube_context:
        return f"{_IN_CLUSTER}/{options.namespace or _OWN_NAMESPACE.read_text().strip()}"
    try:
        loader = config.kube_config.KubeConfigLoader(
            config.kube_config.KubeConfigMerger(_kubeconfig()).config or {}, options.kube_context or None
        )
    except (config.ConfigException, yaml.YAMLError) as error:
        raise SettingsError(f"No cluster is known: {error} {_HOW_TO_CONNECT}") from error
    context = loader.current_context
    return f"{context['name']}/{options.namespace or context['context'].get('namespace') or 'default'}"


class Cluster:
    def __init__(self, place: str) -> None:
        context, _, self.namespace = place.rpartition("/")
        library = _library()
        settings = library.client.Configuration()
        try:
            if context == _IN_CLUSTER:
                library.config.load_incluster_config(settings)
            else:
                library.config.load_kube_config(_kubeconfig(), context, settings, persist_config=False)
        except library.config.ConfigException as error:
            raise SettingsError(f"The cluster {context} is not known here: {error} {_HOW_TO_CONNECT}") from error
        settings.retries = False
        self._client = library.client.ApiClient(settings)

    def path(self, kind: str, name: str = "") -> str:
        group = {"jobs": "apis/batch/v1", "localqueues": "apis/kueue.x-k8s.io/v1beta1"}.get(kind, "api/v1")
        return f"/{group}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=tenacity.stop_after_attempt(4),
        wait=tenacity.wait_exponential(),
        reraise=True,
    )
    def ask(self, method: str, path: str, body: object = None, **query: str) -> Any:
        """Plain JSON both ways, so that the dry run shows what is sent. Every request of ours is safe to repeat."""
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        try:
            request = self._client.param_serialize(
                method, path, None, [*query.items()], headers, body, auth_settings=["BearerToken"]
            )
            response = self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
            content = response.read().decode(errors="replace")
        except urllib3.exceptions.HTTPError as error:
            raise TransientError(
                f"The cluster at {self._client.configuration.host} does not answer: {error}"
            ) from error
        except _library().client.ApiException as error:  # its certificate
            raise Refused(401, str(error.reason)) from error
        if response.status < 300:
            return json.loads(content)
        message = json.loads(content).get("message", "") if content.startswith("{") else content[:300]
        if response.status in (408, 429) or response.status >= 500:
            raise TransientError(f"The cluster keeps failing: HTTP {response.status}: {message}")
        raise Refused(response.status, message)

    def find(self, method: str, path: str, body: object = None) -> Any:
        """None if there is no such object."""
        try:
            return self.ask(method, path, body)
        except Refused as refusal:
            if refusal.status != 404:
                raise
        return None

    def items(self, kind: str, **query: str) -> list[Any]:
        return self.ask("GET", self.path(kind), **query)["items"] or []

    def create(self, kind: str, body: dict[str, Any]) -> Any:
        """The object, whether it is new or was there."""
        try:
            return self.ask("POST", self.path(kind), body, fieldValidation="Strict")
        except Refused as refusal:
            if refusal.status != 409:
                raise
        return self.find("GET", self.path(kind, body["metadata"]["name"]))
