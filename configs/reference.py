"""Prints docs/settings.md from the models, so that the page cannot drift from them."""

import enum
import typing
from typing import Any

import yaml

from configs.run_config import GROUPS

_INTRODUCTION = """# Settings

```sh
headrace COMMAND [CONFIG] [key=value ...] [--json]
headrace config tiny steps=500    # prints the result
```

CONFIG is a preset or a YAML file; a file can build on a preset with `preset: tiny`. Every name is unique, so it may
stand under its group or at the top. Overrides come last. `none` or -1 unsets a count, and relative paths start at the
working folder.

Setting one of `steps` and `num_epoch`, or one of the two batch sizes, clears the other if it came from an earlier
layer. In the same way `tokenizer_path` and `load_parameters_path` clear `vocab_size`, and `dataset_path` clears
`grain_train_files`.

With `--json`, standard output is one JSON object, on failure too (with `error`). The exit status is 0 when done, 1 on
failure, 2 for wrong settings and 3 for refused data.
"""


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumType):
        return [*map(str, annotation)]
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def settings_page() -> str:
    lines = [_INTRODUCTION]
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
    print(settings_page(), end="")
