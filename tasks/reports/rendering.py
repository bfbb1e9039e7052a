"""A stage's description as Markdown, HTML and plain text. Text from datasets and settings stays text."""

import base64
import re
from html import escape

from tasks.runners.stage import Description, Table


def _cell(value: object) -> str:
    text = "" if value is None else f"{value:,}" if type(value) is int else str(value)
    return text.encode(errors="replace").decode()


def _markdown_text(value: object) -> str:
    # As character references, which no Markdown dialect takes for markup or turns into a link.
    return re.sub(r"[^\w ,%]|_", lambda match: " " if match[0].isspace() else f"&#{ord(match[0])};", _cell(value))


def _markdown_table(table: Table) -> str:
    lines = [
        [*map(_markdown_text, table.header)],
        ["---"] * len(table.header),
        *([*map(_markdown_text, row)] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def to_markdown(description: Description, metrics: dict[str, object]) -> str:
    rows = [(name, f"{value:.4g}" if isinstance(value, float) else value) for name, value in metrics.items()]
    blocks = [f"**{_markdown_text(description.headline)}**"]
    blocks += [f"> {_markdown_text(warning)}" for warning in description.warnings]
    blocks += [
        f"![chart](data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()})" for svg in description.charts
    ]
    return "\n\n".join([*blocks, *map(_markdown_table, [*description.tables, Table(("Metric", ""), rows)])])


def text_table(table: Table) -> list[str]:
    rows = [[*map(_cell, row)] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def html_text(value: object) -> str:
    return escape(_cell(value))


def html_table(table: Table) -> str:
    header = "".join(f"<th>{html_text(cell)}</th>" for cell in table.header)
    rows = "".join(f"<tr>{''.join(f'<td>{html_text(cell)}</td>' for cell in row)}</tr>" for row in table.rows)
    return f"<table>{header and f'<tr>{header}</tr>'}{rows}</table>"


def to_html(description: Description) -> str:
    blocks = [f"<p>{html_text(description.headline)}</p>"]
    blocks += [f'<p class="warning">{html_text(warning)}</p>' for warning in description.warnings]
    return "\n".join([*blocks, *description.charts, *map(html_table, description.tables)])
