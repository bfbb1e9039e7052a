"""Reads a YAML file with every scalar as text: the settings' own types decide what `no`, `1e-3` or `010` means."""

from typing import Any, ClassVar

import yaml

from headrace import storage
from headrace.errors import SettingsError
from headrace.limits import MAX_CONFIG_BYTES

_KEPT_TAGS = ("tag:yaml.org,2002:merge", "tag:yaml.org,2002:null")


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _NoRepeatsLoader(_TextLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


def _require_bounded(content: Any, where: str) -> None:
    """Aliases let a few lines stand for billions of values."""
    pending = [content]
    for _ in range(MAX_CONFIG_BYTES):
        if not pending:
            return
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    raise SettingsError(f"{where} expands past the limit of {MAX_CONFIG_BYTES:,} values.")


def _parse(text: bytes, where: str, repeats: bool) -> Any:
    try:
        return yaml.load(text, _TextLoader if repeats else _NoRepeatsLoader)
    except yaml.reader.ReaderError as error:
        raise SettingsError(f"{where} is not UTF-8 text (at position {error.position}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " YAML needs spaces where this has a tab." if "\\t" in str(error.problem) else ""
        if ":\xa0".encode() in text:
            hint += " A colon has a no-break space after it; type a plain one."
        raise SettingsError(f"{where}{line}: {error.problem}.{hint}") from error
    except (RecursionError, ValueError) as error:
        raise SettingsError(f"{where} cannot be read as YAML: {error}.") from error


def read_mapping(path: str, *, repeats: bool = False) -> dict[str, Any]:
    """With `repeats`, the last of two equal keys wins; otherwise they are an error."""
    file = storage.stat(path)
    if not file:
        raise SettingsError(f"There is no file {path}.")
    if file.size > MAX_CONFIG_BYTES:
        raise SettingsError(f"{path} has {file.size:,} bytes, over the limit of {MAX_CONFIG_BYTES:,} for settings.")
    content = _parse(storage.read(path), path, repeats)
    _require_bounded(content, path)
    if not isinstance(content, dict | None):
        raise SettingsError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return {str(key).strip(): value for key, value in (content or {}).items()}
