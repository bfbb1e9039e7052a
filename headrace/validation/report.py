"""What validation found."""

from typing import Annotated, Literal

from headrace.datasets.manifest import Manifest
from headrace.errors import DataError, counted
from headrace.schema import Added, Frozen, Stored

_PROBLEMS_IN_A_MESSAGE = 10


class Problem(Frozen):
    """An error or a warning of validation, with its place if it has one."""

    severity: Literal["error", "warning"]
    kind: str
    message: str
    file: str | None = None
    offset: int | None = None
    """A byte offset in TFRecord and JSON Lines (in the inflated bytes, if compressed); else a record number."""
    count: int = 1
    line: Annotated[int | None, Added(None)] = None
    """In JSON Lines, from 1."""

    def __str__(self) -> str:
        place = self.file if self.offset is None else f"{self.file}, offset {self.offset}"
        place = f"{self.file}, line {self.line}" if self.line else place
        return f"{place}: {self.message}" if place else self.message


class SplitStatistics(Frozen):
    """Of the records read: all under `full`, those at the shards' ends under `quick`."""

    documents: int
    total_length: int
    """Lengths are bytes of text, or counts of token ids."""
    shortest: int
    median: int
    p99: int
    longest: int
    empty: int
    not_utf8: int
    duplicates: int | None
    largest_id: int | None
    bad_records: int
    bad_bytes: int
    held_out: Annotated[int, Added(0)] = 0
    """Documents that `holdout_fraction` took for evaluation. The other figures leave them out."""
    forgotten: Annotated[int, Added(0)] = 0
    """Documents that are left out, since `headrace forget` has banned them."""
    redacted: Annotated[dict[str, int], Added({})] = {}
    """The values that `redact` has replaced, by kind."""
    sampled_bytes: Annotated[int, Added(0)] = 0
    private_values: Annotated[dict[str, int], Added({})] = {}
    """The keys, email addresses and IP addresses that are left in a sample of so many bytes."""


class ValidationReport(Stored):
    """All problems at once, statistics for each split, and the manifest completed with counts and digests."""

    manifest: Manifest
    mode: Literal["full", "quick"]
    problems: tuple[Problem, ...]
    statistics: dict[str, SplitStatistics]
    overlap: int | None
    """Evaluation documents that also stand in train."""
    shards_read: int
    """The others came from the cache."""
    overlapping: Annotated[tuple[int, ...], Added(())] = ()
    """The hashes of the documents that `overlap` counts."""
    copies_with_forgotten: Annotated[tuple[str, ...], Added(())] = ()
    """The copies in the cache through which shards are read that still hold forgotten documents."""

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def records(self) -> int | None:
        return self.manifest.train.records

    def require_ok(self) -> Manifest:
        """The manifest to train on, or a `DataError` that lists the errors."""
        if self.ok:
            return self.manifest
        lines = [f"  {problem}" for problem in self.errors[:_PROBLEMS_IN_A_MESSAGE]]
        if len(self.errors) > len(lines):
            lines.append(f"  and {len(self.errors) - len(lines):,} more; `headrace validate --json` lists them")
        skipping = self.manifest.max_bad_fraction is not None
        damaged = any(split.bad_bytes for split in self.statistics.values())
        if damaged and not skipping:
            lines.append("Restore the files, or set on_bad_data=skip to leave damaged records out.")
        raise DataError("\n".join([f"The data is refused, with {counted(len(self.errors), 'error')}:", *lines]))
