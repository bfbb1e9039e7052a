"""Calls to a cluster's API server, with a time limit, bounded retries and errors that say what to do."""

import json
import os
import pathlib
from typing import Any, ClassVar

import urllib3
import yaml

from configs.cloud import CloudOptions
from headrace import retries
from headrace.errors import HeadraceError, SettingsError, TransientError, how_to_install

_TIMEOUT_SECONDS = 30
KUEUE_VERSIONS = "apis/kueue.x-k8s.io/v1beta2", "apis/kueue.x-k8s.io/v1beta1"
_IN_CLUSTER = "in-cluster"
_OWN_NAMESPACE = pathlib.Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_HOW_TO_CONNECT = "Run `gcloud container clusters get-credentials CLUSTER`, or set KUBECONFIG or kube_context."
_HOW_TO_LOG_IN = "For GKE, run `gcloud components install gke-gcloud-auth-plugin` and `gcloud auth login`."


class Refused(HeadraceError):
    def __init__(self, status: int, message: str) -> None:
        advice = {401: _HOW_TO_LOG_IN, 403: "docs/kubernetes.md lists the permissions needed."}.get(status, "")
        super().__init__(f"The cluster refused the request: {message.rstrip('.')}. {advice}".strip())
        self.status = status


def _library() -> Any:
    try:
        import kubernetes
    except ImportError as error:
        raise SettingsError(f"launcher=kubernetes needs its client. {how_to_install('kubernetes')}") from error
    return kubernetes


def _kubeconfigs() -> list[str]:
    """kubectl passes over a file that is missing or empty."""
    listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return [path for path in map(os.path.expanduser, listed) if os.path.isfile(path) and os.path.getsize(path)]


def _current_context(paths: list[str]) -> str | None:
    """The first file's, as for kubectl. The client would take the last one's."""
    files = (yaml.safe_load(pathlib.Path(path).read_bytes()) for path in paths)
    return next(filter(None, (each.get("current-context") for each in files if isinstance(each, dict))), None)


def place_of(options: CloudOptions) -> str:
    """`context/namespace`. It is stored with the job, which stays where it is if the current context changes."""
    reading = _library().config.kube_config
    paths = _kubeconfigs()
    if "KUBERNETES_SERVICE_HOST" in os.environ and not paths and not options.kube_context:
        return f"{_IN_CLUSTER}/{options.namespace or _OWN_NAMESPACE.read_text().strip()}"
    try:
        name = options.kube_context or _current_context(paths)
        merged = reading.KubeConfigMerger(os.pathsep.join(paths)).config
        context = reading.KubeConfigLoader(merged or {}, name).current_context
    except (reading.ConfigException, yaml.YAMLError) as error:
        raise SettingsError(f"No cluster is known: {error}. {_HOW_TO_CONNECT}") from error
    return f"{context['name']}/{options.namespace or context['context'].get('namespace') or 'default'}"


def _connect(context: str) -> Any:
    library = _library()
    settings = library.client.Configuration()
    try:
        if context == _IN_CLUSTER and "KUBERNETES_SERVICE_HOST" in os.environ:
            library.config.load_incluster_config(settings)
        else:
            library.config.load_kube_config(os.pathsep.join(_kubeconfigs()), context, settings, persist_config=False)
    except library.config.ConfigException as error:
        raise SettingsError(
            f"The job's cluster, {context}, is not known here: {error}. If you know that cluster under another "
            f"name, run `kubectl config rename-context NAME {context}`."
        ) from error
    settings.retries = False
    return library.client.ApiClient(settings)


class Cluster:
    _have_let_us_in: ClassVar[set[str]] = set()

    def __init__(self, place: str) -> None:
        self._context, _, self.namespace = place.rpartition("/")
        self._client = _connect(self._context)

    def path(self, kind: str, name: str = "", group: str = "") -> str:
        group = group or ("apis/batch/v1" if kind == "jobs" else "api/v1")
        return f"/{group}/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")

    def _error(self, status: int, message: str) -> HeadraceError:
        if status in (408, 429) or status >= 500:
            return TransientError(f"The cluster keeps failing: HTTP {status}: {message}")
        if status != 401 and "system:anonymous" not in message:
            return Refused(status, message)
        if self._context not in self._have_let_us_in:
            return Refused(401, message)
        # The client only logs it when the plugin that makes tokens fails, and goes on with an old one or none.
        self._client = _connect(self._context)
        return TransientError(f"The cluster no longer takes our token: {message}")

    @retries.with_backoff(attempts=4).wraps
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
            self._have_let_us_in.add(self._context)
            return json.loads(content)
        message = json.loads(content).get("message", "") if content.startswith("{") else content[:300]
        raise self._error(response.status, message)

    def find(self, method: str, path: str, body: object = None, none_for: int = 404, **query: str) -> Any:
        """None if it is refused with that status, which by default says that there is no such object."""
        try:
            return self.ask(method, path, body, **query)
        except Refused as refusal:
            if refusal.status != none_for:
                raise
        return None

    def items(self, kind: str, **query: str) -> list[Any]:
        return self.ask("GET", self.path(kind), **query)["items"] or []

    def rehearse(self, kind: str, body: dict[str, Any]) -> Any:
        """The object as the cluster would change and keep it. Nothing is created."""
        return self.ask("POST", self.path(kind), body, dryRun="All", fieldValidation="Strict")

    def create(self, kind: str, body: dict[str, Any]) -> Any:
        """The object, whether it is new or was there."""
        created = self.find("POST", self.path(kind), body, none_for=409, fieldValidation="Strict")
        return created or self.find("GET", self.path(kind, body["metadata"]["name"]))
