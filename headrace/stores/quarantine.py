"""What a model keeps out of training. The registry stores it, so that a rejection and its quarantine are one step."""

from typing import Literal, NamedTuple

from headrace.schema import Frozen

Cause = Literal["damaged", "junk", "rejected", "by_hand"]


class HashRange(NamedTuple):
    """A part of one of the registry's files of document hashes."""

    name: str
    start: int
    documents: int


class Quarantined(Frozen):
    path: str
    size: int
    checksum: str
    cause: Cause
    reason: str
    since: str = ""
    run_name: str = ""
    hashes: tuple[HashRange, ...] = ()
    """Its new documents, which also stay out when another shard brings them."""
    is_whole: bool = True
    """False if it also holds documents that the model has trained on. Those stay in use."""
    exists: bool = True
    has_copies: bool = False
    """Whether other shards brought its documents on the last night that looked."""

    @property
    def content(self) -> tuple[int, str]:
        return self.size, self.checksum

    @property
    def is_listed(self) -> bool:
        """One that is gone is still remembered, in case it is delivered again."""
        return self.exists or self.has_copies
