"""Asks Google's APIs whether a slice could be had, without asking for one."""

from collections.abc import Callable, Iterator
from typing import Any

from google.api_core import exceptions

from configs.cloud import CloudOptions
from headrace.errors import SettingsError, TransientError
from tpu_jobs.launchers.cloud import api
from tpu_jobs.launchers.cloud.compute_engine import IMAGE, machine_type_of
from tpu_jobs.launchers.cloud.slices import SliceRequest, region_of, secret_path
from tpu_jobs.launchers.interface import Check

_VERBS = ("create", "get", "list", "delete")
_FOR_AN_INSTANCE = ("disks.create", "zoneOperations.get", "instances.setMetadata", "instances.setLabels")
_GROUP_PARTS = ("instanceGroupManagers", "instanceTemplates", "resourcePolicies")


def _look(name: str, service: str, path: str, judge: Callable[[Any], Check], miss: Check, body: object = None) -> Check:
    """What `judge` makes of the answer, or `miss` if there is no such thing."""
    try:
        return judge(api.fetch(service, path, body))
    except exceptions.NotFound:
        return miss
    except (exceptions.GoogleAPICallError, TransientError) as error:
        why = api.reason(error) if isinstance(error, exceptions.GoogleAPICallError) else error
        return Check(name, None, f"It could not be checked: {why}.")


def _exists(
    name: str, service: str, path: str, fix: str, lack: str = "", will_do: Callable[[Any], bool] = lambda found: True
) -> Check:
    miss = Check(name, False, lack or f"There is no {path[path.index('projects/') :]}.", fix)
    return _look(name, service, path, lambda found: Check(name, True) if will_do(found) else miss, miss)


def _permitted(name: str, service: str, resource: str, needed: list[str], fix: str) -> Check:
    def judge(found: Any) -> Check:
        missing = [each for each in needed if each not in found.get("permissions", ())]
        return Check(name, False, f"You lack {', '.join(missing)}.", fix) if missing else Check(name, True)

    miss = Check(name, False, f"There is no {resource}.", "Create it, or correct the setting.")
    return _look(name, service, f"v1/{resource}:testIamPermissions", judge, miss, {"permissions": needed})


def _permissions(wanted: SliceRequest, is_queued: bool) -> Iterator[Check]:
    project, account = wanted.options.project, wanted.options.service_account
    if is_queued:
        role, needed = "tpu.admin", [f"tpu.nodes.{verb}" for verb in _VERBS]
    else:
        kinds = [f"instances.{verb}" for verb in _VERBS] + [*_FOR_AN_INSTANCE]
        kinds += [
            f"{part}.{verb}" for part in _GROUP_PARTS for verb in (_VERBS if wanted.tpu.hosts > 1 else ("get", "list"))
        ]
        role, needed = "compute.instanceAdmin.v1", [f"compute.{each}" for each in kinds]
    fix = f"gcloud projects add-iam-policy-binding {project} --member user:YOU --role roles/{role}"
    yield _permitted(
        "permission to create and delete slices", "cloudresourcemanager", f"projects/{project}", needed, fix
    )
    if account:
        grant = "--member user:YOU --role roles/iam.serviceAccountUser"
        fix = f"gcloud iam service-accounts add-iam-policy-binding {account} {grant}"
        resource = f"projects/-/serviceAccounts/{account}"
        yield _permitted(
            "permission to run hosts as service_account", "iam", resource, ["iam.serviceAccounts.actAs"], fix
        )
    else:
        unknown = "You need roles/iam.serviceAccountUser on the project's default account, which was not checked."
        yield Check("permission to run hosts", None, unknown, "Set service_account.")


def _of_compute(path: str, project: str) -> str:
    """For a path with or without its project."""
    if "projects/" in path:
        return f"compute/v1/{path[path.index('projects/') :]}"
    return f"compute/v1/projects/{project}/{path}"


def _machines(wanted: SliceRequest, is_queued: bool) -> Iterator[Check]:
    options, zone, tpu = wanted.options, wanted.zone, wanted.tpu
    offered = f"{tpu.name} in {zone}"
    elsewhere = f"Take {zone} out of zones, or set another accelerator_type."
    if is_queued:
        location = f"v2/projects/{options.project}/locations/{zone}"
        runtime = options.runtime_version or tpu.generation.runtime_version
        yield _exists(offered, "tpu", f"{location}/acceleratorTypes/{tpu.name}", elsewhere)
        fix = f"Set runtime_version to one of `gcloud compute tpus tpu-vm versions list --zone {zone}`."
        yield _exists(f"runtime in {zone}", "tpu", f"{location}/runtimeVersions/{runtime}", fix)
        return
    yield _exists(
        offered, "compute", _of_compute(f"zones/{zone}/machineTypes/{machine_type_of(tpu)}", options.project), elsewhere
    )
    image = _of_compute(options.runtime_version or IMAGE, options.project)
    yield _exists("machine image", "compute", image, "Set runtime_version to an image's path, or leave it unset.")
    if name := options.reservation:
        path = _of_compute(
            f"zones/{zone}/reservations/{name.rpartition('/')[2]}",
            name.split("/")[1] if "/" in name else options.project,
        )
        yield _exists(f"reservation in {zone}", "compute", path, "Correct reservation, and set zones to its zone.")


def _network(wanted: SliceRequest, is_queued: bool) -> Iterator[Check]:
    options = wanted.options
    region = region_of(wanted.zone)
    network = options.network.rpartition("/")[2]
    # Unset, the TPU API takes the one named `default`, and Compute Engine an auto network's own, which has its name.
    subnetwork = options.subnetwork or ("default" if is_queued else network)
    path = _of_compute(
        subnetwork if "/" in subnetwork else f"regions/{region}/subnetworks/{subnetwork}", options.project
    )

    def is_in_the_network(found: Any) -> bool:
        return bool(found["network"].rpartition("/")[2] == network)

    def has_nat(routers: Any) -> bool:
        return any(each.get("nats") and is_in_the_network(each) for each in routers.get("items", ()))

    fix = f"Set subnetwork to one of `gcloud compute networks subnets list --network {network}`."
    lack = f"The network {network} has no subnetwork {subnetwork} there."
    yield _exists(f"subnetwork in {region}", "compute", path, fix, lack, is_in_the_network)
    if not options.external_ips:
        path = f"{path.partition('/regions/')[0]}/regions/{region}/routers"
        fix = "Add it with `gcloud compute routers nats create`, or set external_ips=true."
        lack = "Without it, hosts with no external address cannot install the job."
        yield _exists(f"Cloud NAT in {region}", "compute", path, fix, lack, has_nat)


def require_secret(options: CloudOptions) -> None:
    """Only the hosts' account needs the right to read it."""
    fix = "Create it, as docs/buckets.md shows, or correct host_secret."
    found = _exists("host_secret", "secretmanager", f"v1/{secret_path(options)}", fix)
    if found.ok is False:
        raise SettingsError(f"{found.detail} {fix}")


def diagnose(requests: list[SliceRequest], is_queued: bool) -> list[Check]:
    """`requests` has one for each zone."""
    checks = [*_permissions(requests[0], is_queued)]
    for wanted in requests:
        checks += [*_machines(wanted, is_queued), *_network(wanted, is_queued)]
    unknown = (
        "Only a request tells whether there are quota and capacity, and only a host whether it can use the bucket."
    )
    return [*dict.fromkeys(checks), Check("quota, capacity and the hosts' access", None, unknown)]
