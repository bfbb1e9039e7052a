"""A stage's result as people see it: in the log, the summary, its artifact and the report."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    """Cells are plain text; whoever shows them escapes them."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Description(NamedTuple):
    headline: str
    counts: dict[str, Any]
    cached: bool = False
    tables: Sequence[Table] = ()
    warnings: Sequence[str] = ()
    charts: Sequence[str] = ()  # SVG


@dataclasses.dataclass
class StageRecord:
    seconds: float = 0.0
    attempts: int = 0
    description: Description = Description("", {})  # noqa: RUF009 (no headline until the stage has ended)

    def summary(self) -> dict[str, Any]:
        timing = {"seconds": round(self.seconds, 3), "attempts": self.attempts, "cached": self.description.cached}
        return timing | self.description.counts
