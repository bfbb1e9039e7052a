"""A stage's result as people see it: in the log, the summary, its artifact and the report.

Text from datasets and settings stays text, in Markdown as on a terminal.
"""

import base64
import dataclasses
import re
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import rich.box
import rich.console
import rich.table

from headrace.errors import printable

_NO_WRAPPING = 1 << 20
_CHARACTERS_ACROSS = 75


class Table(NamedTuple):
    """Cells are plain text; whoever shows them escapes them."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    topic: Literal["sets", "attempts"] | None = None  # of the tables that have their own place in a run's report


class Description(NamedTuple):
    headline: str
    counts: dict[str, Any]
    cached: bool = False
    tables: Sequence[Table] = ()
    warnings: Sequence[str] = ()
    charts: Sequence[str] = ()  # SVG
    links: Sequence[tuple[str, str]] = ()  # each with its text first


@dataclasses.dataclass
class StageRecord:
    seconds: float = 0.0
    attempts: int = 0
    description: Description = Description("", {})  # noqa: RUF009 (no headline until the stage has ended)
    is_unfinished: bool = False  # it raised, or its result ended the run

    def summary(self) -> dict[str, Any]:
        timing = {"seconds": round(self.seconds, 3), "attempts": self.attempts, "cached": self.description.cached}
        return timing | self.description.counts


def cell_text(value: object) -> str:
    text = "" if value is None else f"{value:,}" if type(value) is int else str(value)
    return printable(text.encode(errors="replace").decode())


def markdown_text(value: object) -> str:
    # As character references, which no Markdown dialect takes for markup or turns into a link.
    return re.sub(r"[^\w ,%]|_", lambda match: " " if match[0].isspace() else f"&#{ord(match[0])};", cell_text(value))


def _lines(table: Table, as_text: Callable[[object], str], **style: Any) -> list[str]:
    grid = rich.table.Table(*map(as_text, table.header), **style)
    for row in table.rows:
        grid.add_row(*(as_text(cell).expandtabs() for cell in row))
    # Without a height, rich ignores the width on a dumb terminal.
    console = rich.console.Console(width=_NO_WRAPPING, height=1, color_system=None, markup=False, emoji=False)
    with console.capture() as captured:
        console.print(grid)
    return [line.rstrip() for line in captured.get().split("\n")[:-1]]


def text_table(table: Table) -> list[str]:
    return _lines(table, cell_text, box=None, pad_edge=False)


def _markdown_table(table: Table) -> str:
    """Prefect's UI breaks no path, and would print a wide table over the page's margin. Then a list is safer."""
    columns = zip(table.header, *table.rows, strict=True)
    words = (re.findall(r"[^\s-]*-?", " ".join(map(cell_text, column))) for column in [*columns][:-1])
    if sum(max(map(len, each)) for each in words) <= _CHARACTERS_ACROSS:
        return "\n".join(_lines(table, markdown_text, box=rich.box.MARKDOWN)).strip()
    items = []
    for row in table.rows:
        cells = ((markdown_text(name), markdown_text(cell)) for name, cell in zip(table.header, row, strict=True))
        items.append("  \n  ".join(f"**{name}** {cell}" if name else cell for name, cell in cells if cell))
    return "\n\n".join(f"- {item}" for item in items)


def to_markdown(description: Description) -> str:
    # Lists and mappings have tables of their own.
    single = {name: value for name, value in description.counts.items() if not isinstance(value, list | dict)}
    rows = [(name, f"{value:.4g}" if isinstance(value, float) else value) for name, value in single.items()]
    blocks = [f"**{markdown_text(description.headline)}**"]
    blocks += [f"[{markdown_text(text)}]({urllib.parse.quote(url, ':/%')})" for text, url in description.links]
    blocks += [f"> {markdown_text(warning)}" for warning in description.warnings]
    for svg in description.charts:
        blocks.append(f"![chart](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})")
    blocks += [_markdown_table(table) for table in (*description.tables, Table(("Metric", ""), rows)) if table.rows]
    return "\n\n".join(blocks)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24:,} days {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def rounded(count: int) -> str:
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if count >= size * 0.9995:
            return f"{count / size:.3g} {word}"
    return f"{count:,}"


def minute(time: str) -> str:
    """Of a time in ISO format."""
    return time[:16].replace("T", " ")
