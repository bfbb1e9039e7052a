"""What the cloud launcher and the sweep need from an API that gives out slices."""

from typing import Any, Literal, NamedTuple, Protocol

from tpu_jobs.launchers.cloud.order import Order


class Sighting(NamedTuple):
    state: Literal["absent", "waiting", "starting", "running", "preempted", "no_capacity", "no_quota", "failed"]
    detail: str = ""


class Owned(NamedTuple):
    """A slice that carries Headrace's label."""

    name: str
    zone: str
    job: str


class Provisioner(Protocol):
    def requests(self, order: Order) -> list[Any]:
        """What `create` sends, as the client's messages. Contacts nothing."""

    def create(self, order: Order) -> Sighting:
        """Safe to call again for the same order."""

    def look(self, order: Order) -> Sighting: ...

    def delete(self, name: str, zone: str) -> bool:
        """Asks for the slice and all its parts to be deleted. True once nothing is left."""

    def owned(self, zone: str) -> list[Owned]: ...
