"""Slices as queued resources of the Cloud TPU API."""

import contextlib
import functools
import math
import time
from typing import Any

from google.api_core import exceptions
from google.cloud import tpu_v2

from configs.cloud import OWNER_LABEL
from headrace.errors import SettingsError
from tpu_jobs.accelerators import parse_slice
from tpu_jobs.launchers.cloud import api
from tpu_jobs.launchers.cloud.failures import SliceStatus, classify
from tpu_jobs.launchers.cloud.slices import JOB_KEY, OWNER, SCOPES, LabelledSlice, SliceRequest, is_ours

_SECONDS_TO_EXPIRE = 600  # past the launcher's own timeout, so that it only matters once the flow is gone
_OPERATION_SECONDS = 60


def _failure(error: Any) -> SliceStatus:
    return classify("error", f"code {error.code}: {error.message.rstrip('.')}")


class QueuedResources:
    def __init__(self, project: str) -> None:
        self._project = project

    @functools.cached_property
    def _client(self) -> Any:
        return api.connect(tpu_v2.TpuClient, "tpu")

    def _location(self, zone: str) -> str:
        return f"projects/{self._project}/locations/{zone}"

    def _path(self, name: str, zone: str) -> str:
        return f"{self._location(zone)}/queuedResources/{name}"

    def requests(self, wanted: SliceRequest) -> list[dict[str, Any]]:
        return [api.as_sent(self._request(wanted))]

    def _request(self, wanted: SliceRequest) -> Any:
        options, location = wanted.options, self._location(wanted.zone)
        if options.provisioning_model == "flex_start":
            raise SettingsError("provisioning_model=flex_start needs launcher=compute_engine or kubernetes.")
        if options.disk_gb or wanted.tpu != parse_slice(wanted.tpu.name):
            raise SettingsError("disk_gb and chips_per_host need launcher=compute_engine or kubernetes.")
        node = {
            "accelerator_type": wanted.tpu.name,
            "runtime_version": options.runtime_version or wanted.tpu.generation.runtime_version,
            "network_config": {
                "network": options.network,
                "subnetwork": options.subnetwork,
                "enable_external_ips": options.external_ips,
            },
            "service_account": {"email": options.service_account, "scope": SCOPES},
            "labels": wanted.labels,
            "metadata": wanted.metadata(
                f"{api.endpoint('tpu')}/v2/{self._path(wanted.name, wanted.zone)}?force=true",
                api.endpoint("secretmanager"),
            ),
        }
        timeout = math.ceil(options.capacity_wait_seconds) + _SECONDS_TO_EXPIRE
        resource: dict[str, Any] = {
            "tpu": {"node_spec": [{"parent": location, "node_id": wanted.name, "node": node}]},
            "queueing_policy": {"valid_until_duration": {"seconds": timeout}},
        }
        if options.provisioning_model == "spot":
            resource["spot"] = {}
        elif options.provisioning_model == "reserved":
            resource["guaranteed"], node["scheduling_config"] = {}, {"reserved": True}
            if name := options.reservation:
                resource["reservation_name"] = name if "/" in name else f"{location}/reservations/{name}"
        identity = {"parent": location, "queued_resource_id": wanted.name, "request_id": wanted.request_id("create")}
        return tpu_v2.CreateQueuedResourceRequest(queued_resource=resource, **identity)

    def create(self, wanted: SliceRequest) -> SliceStatus:
        with api.translating_errors(self._project), contextlib.suppress(exceptions.Conflict):
            try:
                operation = api.call(self._client.create_queued_resource, self._request(wanted), creates=True)
            except exceptions.GoogleAPICallError as error:
                return api.refusal_of(error)
            # It ends once the request is queued; if it fails, only it says why.
            operation = operation.operation
            deadline = time.monotonic() + _OPERATION_SECONDS
            while not operation.done and time.monotonic() < deadline:
                time.sleep(0.5)
                operation = api.find(self._client.get_operation, {"name": operation.name}) or operation
            if operation.error.code:
                return _failure(operation.error)
        return SliceStatus("waiting", "requested")

    def _get(self, name: str, zone: str) -> Any:
        return api.find(self._client.get_queued_resource, {"name": self._path(name, zone)})

    def status(self, wanted: SliceRequest) -> SliceStatus:
        with api.translating_errors(self._project):
            resource = self._get(wanted.name, wanted.zone)
        if resource is None:
            return SliceStatus("absent")
        state, initiator = resource.state.state.name, resource.state.state_initiator.name
        if state == "FAILED":
            return _failure(resource.state.failed_data.error)
        return classify("queued_resource", f"{state} by {initiator}" if state.startswith("SUSPEND") else state)

    def delete(self, name: str, zone: str) -> bool:
        with api.translating_errors(self._project):
            resource = self._get(name, zone)
            if resource is None:
                return True
            # While it is being provisioned or suspended the service refuses, and is asked again.
            with contextlib.suppress(exceptions.BadRequest, exceptions.Conflict):
                if resource.state.state.name != "DELETING":
                    api.find(self._client.delete_queued_resource, {"name": resource.name, "force": True})
        return False

    def list_slices(self, zone: str) -> list[LabelledSlice]:
        with api.translating_errors(self._project):
            resources = api.call(self._client.list_queued_resources, {"parent": self._location(zone)})
        found = []
        for resource in resources:
            name = resource.name.rpartition("/")[2]
            node = resource.tpu.node_spec[0].node if resource.tpu.node_spec else tpu_v2.Node()
            # One that is ACTIVE may come back without its labels and metadata.
            if (node.labels.get(OWNER_LABEL) == OWNER and JOB_KEY in node.metadata) or is_ours(name):
                found.append(LabelledSlice(name, zone, node.metadata.get(JOB_KEY, "")))
        return found
