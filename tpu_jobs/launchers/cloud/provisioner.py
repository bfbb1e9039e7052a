"""What the cloud launcher and the sweep need from an API that gives out slices."""

from typing import Any, Literal, NamedTuple, Protocol

from tpu_jobs.launchers.cloud.slice_request import SliceRequest


class SliceStatus(NamedTuple):
    state: Literal["absent", "waiting", "starting", "running", "preempted", "no_capacity", "no_quota", "failed"]
    detail: str = ""


class LabelledSlice(NamedTuple):
    """A slice that carries Headrace's label."""

    name: str
    zone: str
    job: str


class Provisioner(Protocol):
    def requests(self, wanted: SliceRequest) -> list[Any]:
        """What `create` sends, as the client's messages. Contacts nothing."""

    def create(self, wanted: SliceRequest) -> SliceStatus:
        """Safe to call again for the same request."""

    def status(self, wanted: SliceRequest) -> SliceStatus: ...

    def delete(self, name: str, zone: str) -> bool:
        """Asks for the slice and all its parts to be deleted. True once nothing is left."""

    def list_slices(self, zone: str) -> list[LabelledSlice]: ...
