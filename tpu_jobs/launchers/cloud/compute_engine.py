"""Slices from Compute Engine: an instance for one host; a policy, a template and a group for several."""

import contextlib
import functools
import time
from typing import Any, NamedTuple

from google.api_core import exceptions
from google.cloud import compute_v1

from configs.cloud import OWNER_LABEL
from headrace.errors import SettingsError, TransientError
from tpu_jobs.accelerators import Slice
from tpu_jobs.launchers.cloud import api
from tpu_jobs.launchers.cloud.failures import SliceStatus, classify
from tpu_jobs.launchers.cloud.slices import (
    BOOT_DISK_GB,
    JOB_KEY,
    OWNER,
    SCOPES,
    SECONDS_TO_BOOT,
    LabelledSlice,
    SliceRequest,
    grace_seconds,
    region_of,
)

IMAGE = "projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
_FLEX_WAIT_SECONDS = 90, 7200  # the least and the most that an instance may be told to wait
_OPERATION_SECONDS = 600


def machine_type_of(tpu: Slice) -> str:
    if not tpu.generation.machine_family:
        raise SettingsError(f"Compute Engine has no {tpu.generation.name} TPUs. Set launcher=queued_resource.")
    return f"{tpu.generation.machine_family}-{tpu.chips_per_host}t"


def _payment(wanted: SliceRequest) -> dict[str, Any]:
    options = wanted.options
    scheduling: dict[str, Any] = {"on_host_maintenance": "TERMINATE", "automatic_restart": False}
    # A preempted spot machine stays, stopped: groups demand that, and it tells preemption from deletion.
    scheduling["instance_termination_action"] = "STOP" if options.provisioning_model == "spot" else "DELETE"
    models = {"on_demand": "STANDARD", "spot": "SPOT", "reserved": "RESERVATION_BOUND", "flex_start": "FLEX_START"}
    scheduling["provisioning_model"] = models[options.provisioning_model]
    if options.provisioning_model == "reserved":
        if not options.reservation:
            raise SettingsError("provisioning_model=reserved on Compute Engine needs the name as `reservation`.")
        affinity = {
            "consume_reservation_type": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [options.reservation],
        }
        return {"scheduling": scheduling, "reservation_affinity": affinity}
    if options.provisioning_model != "spot" or wanted.tpu.hosts == 1:  # a group's spot machines take no limit
        seconds = wanted.deadline_seconds + int(grace_seconds(options)) + SECONDS_TO_BOOT
        scheduling["max_run_duration"] = {"seconds": seconds}
    if options.provisioning_model == "flex_start":
        return {"scheduling": scheduling, "reservation_affinity": {"consume_reservation_type": "NO_RESERVATION"}}
    return {"scheduling": scheduling}


def _machine(wanted: SliceRequest, project: str, collection: str) -> dict[str, Any]:
    options = wanted.options
    interface: dict[str, Any] = {
        "network": options.network if "/" in options.network else f"global/networks/{options.network}",
        "access_configs": [{"type_": "ONE_TO_ONE_NAT"}] if options.external_ips else [],
    }
    if name := options.subnetwork:
        interface["subnetwork"] = name if "/" in name else f"regions/{region_of(wanted.zone)}/subnetworks/{name}"
    disk = {"source_image": options.runtime_version or IMAGE, "disk_size_gb": options.disk_gb or BOOT_DISK_GB}
    url = f"{api.endpoint('compute')}/compute/v1/projects/{project}/zones/{wanted.zone}/{collection}/{wanted.name}"
    return _payment(wanted) | {
        "disks": [{"boot": True, "auto_delete": True, "initialize_params": disk}],
        "network_interfaces": [interface],
        "service_accounts": [{"email": options.service_account or "default", "scopes": SCOPES}],
        "labels": wanted.labels,
        "metadata": {
            "items": [
                {"key": key, "value": value}
                for key, value in wanted.metadata(url, api.endpoint("secretmanager")).items()
            ]
        },
    }


def insert_requests(wanted: SliceRequest, project: str) -> dict[str, Any]:
    """By collection, in the order in which they are sent."""
    name = wanted.name
    zone = wanted.zone
    region = region_of(zone)
    machine_type = machine_type_of(wanted.tpu)
    # Policies and groups take no labels, so the sweep knows every part by this description.
    named = {"name": name, "description": f"{JOB_KEY}={wanted.job.path}"}

    def shared(collection: str) -> dict[str, str]:
        return {"project": project, "request_id": wanted.request_id(collection)}

    if wanted.tpu.hosts == 1:
        instance = _machine(wanted, project, "instances")
        instance["machine_type"] = f"zones/{zone}/machineTypes/{machine_type}"
        if wanted.options.provisioning_model == "flex_start":
            least, most = _FLEX_WAIT_SECONDS
            seconds = int(min(max(wanted.options.capacity_wait_seconds, least), most))
            instance["params"] = {"request_valid_for_duration": {"seconds": seconds}}
        request = compute_v1.InsertInstanceRequest(zone=zone, instance_resource=named | instance, **shared("instances"))
        return {"instances": request}
    policy = {"workload_policy": {"type_": "HIGH_THROUGHPUT", "accelerator_topology": wanted.tpu.topology}}
    template = {"properties": _machine(wanted, project, "instanceGroupManagers") | {"machine_type": machine_type}}
    group = {
        "base_instance_name": name,
        "instance_template": f"projects/{project}/regions/{region}/instanceTemplates/{name}",
        "resource_policies": {"workload_policy": f"projects/{project}/regions/{region}/resourcePolicies/{name}"},
        "target_size": wanted.tpu.hosts,
        "target_size_policy": {"mode": "BULK"},
        # One host cannot rejoin a running job; the watcher replaces the whole slice.
        "instance_lifecycle_policy": {"default_action_on_failure": "DO_NOTHING"},
    }
    return {
        "policies": compute_v1.InsertResourcePolicyRequest(
            region=region, resource_policy_resource=named | policy, **shared("policies")
        ),
        "templates": compute_v1.InsertRegionInstanceTemplateRequest(
            region=region, instance_template_resource=named | template, **shared("templates")
        ),
        "groups": compute_v1.InsertInstanceGroupManagerRequest(
            zone=zone, instance_group_manager_resource=named | group, **shared("groups")
        ),
    }


class _Collection(NamedTuple):
    client: Any
    name_field: str
    zonal: bool


# In the order of deletion: a template or policy cannot go while a group uses it.
_COLLECTIONS = {
    "instances": _Collection(compute_v1.InstancesClient, "instance", True),
    "groups": _Collection(compute_v1.InstanceGroupManagersClient, "instance_group_manager", True),
    "templates": _Collection(compute_v1.RegionInstanceTemplatesClient, "instance_template", False),
    "policies": _Collection(compute_v1.ResourcePoliciesClient, "resource_policy", False),
}


def _refusal(errors: Any) -> SliceStatus | None:
    message = "; ".join(f"{error.code}: {error.message.rstrip('.')}" for error in errors)
    return classify("error", message) if message else None


def _of_machines(statuses: list[str], hosts: int) -> SliceStatus:
    states = [classify("machine", status).state for status in statuses]
    if "preempted" in states:
        return SliceStatus("preempted")
    if states.count("running") == hosts:
        return SliceStatus("running")
    started = {*states} & {"running", "starting"}
    return SliceStatus("starting" if started else "waiting", ", ".join(sorted({*filter(None, statuses)})) or "PENDING")


class ComputeEngine:
    def __init__(self, project: str) -> None:
        self._project = project
        self._connect = functools.cache(lambda client: api.connect(client, "compute"))
        self._unfinished: dict[str, str] = {}  # the operation of each instance that waits for capacity

    def _client(self, collection: str) -> Any:
        return self._connect(_COLLECTIONS[collection].client)

    def _address(self, collection: str, zone: str, name: str | None = None) -> dict[str, str]:
        kind = _COLLECTIONS[collection]
        place = {"zone": zone} if kind.zonal else {"region": region_of(zone)}
        return {"project": self._project} | place | ({kind.name_field: name} if name else {})

    def _get(self, collection: str, zone: str, name: str) -> Any:
        return api.find(self._client(collection).get, self._address(collection, zone, name))

    def requests(self, wanted: SliceRequest) -> list[dict[str, Any]]:
        return [*map(api.as_sent, insert_requests(wanted, self._project).values())]

    def _is_queued(self, collection: str, wanted: SliceRequest) -> bool:
        """The operation of a flex-start instance lasts for as long as it waits for capacity."""
        may_wait = collection == "instances" and wanted.options.provisioning_model == "flex_start"
        return may_wait and self._get(collection, wanted.zone, wanted.name) is not None

    def _finished(self, operation: Any, collection: str, wanted: SliceRequest) -> Any:
        zonal = _COLLECTIONS[collection].zonal
        client = compute_v1.ZoneOperationsClient if zonal else compute_v1.RegionOperationsClient
        address = self._address(collection, wanted.zone)
        deadline = time.monotonic() + _OPERATION_SECONDS
        while operation.status != compute_v1.Operation.Status.DONE and not self._is_queued(collection, wanted):
            if time.monotonic() > deadline:
                raise TransientError(f"Compute Engine has not finished {operation.name} in {_OPERATION_SECONDS} s.")
            time.sleep(1)
            operation = api.call(self._connect(client).get, address | {"operation": operation.name})
        return operation

    def create(self, wanted: SliceRequest) -> SliceStatus:
        for collection, request in insert_requests(wanted, self._project).items():
            with api.translating_errors(self._project), contextlib.suppress(exceptions.Conflict):
                try:
                    operation = api.call(self._client(collection).insert_unary, request, creates=True)
                except exceptions.GoogleAPICallError as error:
                    return api.refusal_of(error)
                # A lack of capacity shows only when the operation ends.
                operation = self._finished(operation, collection, wanted)
                if refusal := _refusal(operation.error.errors):
                    return refusal
                if operation.status != compute_v1.Operation.Status.DONE:
                    self._unfinished[wanted.name] = operation.name
        return SliceStatus("waiting", "requested")

    def _group_status(self, group: Any, wanted: SliceRequest) -> SliceStatus:
        address = self._address("groups", wanted.zone, wanted.name)
        members = api.find(self._client("groups").list_managed_instances, address) or []
        seen = _of_machines([member.instance_status for member in members], wanted.tpu.hosts)
        if seen.state == "running":
            topologies = group.status.applied_accelerator_topologies
            return classify("topology", topologies[0].state if topologies else "not applied yet")
        refusal = _refusal(group.status.bulk_instance_operation.last_progress_check.error.errors)
        # A group waits for capacity by itself, and keeps its place; it would wait for quota for ever.
        gives_up = refusal and refusal.state not in ("no_capacity", "busy")
        return refusal if refusal and gives_up and seen.state == "waiting" else seen

    def status(self, wanted: SliceRequest) -> SliceStatus:
        with api.translating_errors(self._project):
            found = self._get("instances" if wanted.tpu.hosts == 1 else "groups", wanted.zone, wanted.name)
            if found is not None and wanted.tpu.hosts > 1:
                return self._group_status(found, wanted)
            seen = SliceStatus("absent") if found is None else _of_machines([found.status], 1)
            if seen.state not in ("absent", "preempted") or wanted.name not in self._unfinished:
                return seen
            # Its operation may say why it never came.
            address = self._address("instances", wanted.zone) | {"operation": self._unfinished[wanted.name]}
            operation = api.find(self._connect(compute_v1.ZoneOperationsClient).get, address)
            refusal = _refusal(operation.error.errors) if operation else None
            return refusal or seen

    def delete(self, name: str, zone: str) -> bool:
        with api.translating_errors(self._project):
            for collection in _COLLECTIONS:
                if self._get(collection, zone, name) is not None:
                    # A resource that is changing or in use is refused, and asked for again.
                    with contextlib.suppress(exceptions.BadRequest, exceptions.Conflict):
                        api.find(self._client(collection).delete_unary, self._address(collection, zone, name))
                    return False
        return True

    def list_slices(self, zone: str) -> list[LabelledSlice]:
        jobs = {}
        with api.translating_errors(self._project):
            for collection in _COLLECTIONS:
                for resource in api.call(self._client(collection).list, self._address(collection, zone)):
                    key, _, job = resource.description.partition("=")
                    labelled = collection != "instances" or resource.labels.get(OWNER_LABEL) == OWNER
                    # Templates and policies belong to a region; the name says which of its zones they serve.
                    if key == JOB_KEY and labelled and resource.name.endswith(f"-{zone.rpartition('-')[2]}"):
                        jobs[resource.name] = job
        return [LabelledSlice(name, zone, job) for name, job in jobs.items()]
