"""Writes the tables of docs/settings.md from the models, so that the page cannot drift from them."""

import enum
import pathlib
import typing
from typing import Any

import yaml

from configs.run_config import GROUPS


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumType):
        return [*map(str, annotation)]
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def with_current_tables(page: str) -> str:
    lines = [page.partition("\n## ")[0]]
    for name, group in GROUPS.items():
        lines += [f"## {name}\n\n{group.__doc__.splitlines()[0]}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        for key, default in group().model_dump(mode="json").items():
            field = group.model_fields[key]
            shown = "" if default in (None, "", []) else f"`{yaml.safe_dump([default], default_flow_style=True)[1:-2]}`"
            choices = ", ".join(f"`{choice}`" for choice in _choices(field.annotation))
            lines.append(f"| `{key}` | {shown} | {f'One of {choices}. ' if choices else ''}{field.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    page = pathlib.Path("docs/settings.md")
    page.write_text(with_current_tables(page.read_text()))
