"""Lists what programs may depend on. At a release: `python -m tests.releases.surface OUT.txt`.

Each line is one fact that has to stay true, so a later release only ever adds lines.
"""

import contextlib
import enum
import inspect
import json
import pathlib
import sys
import tempfile
import typing
from collections.abc import Iterator

import pydantic
import yaml

import headrace
from configs.loader import PRESETS
from configs.reference import _choices
from configs.run_config import GROUPS
from flows.cli import app
from headrace.schema import ChangedDefault
from tests.releases.story import SETTINGS, documents

_CLOUD = "launcher=queued_resource accelerator_type=v5p-8 project=p zones=us-east5-a"
_ON_GS = "dataset_path=gs://b/data base_output_directory=gs://b/runs"


def _parameters(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    words = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY:
            yield f"{name} takes {each.name}={each.default!r}"
        else:
            words.append(each.name if each.default is each.empty else f"{each.name}={each.default!r}")
            yield f"{name}({', '.join(words)}"
    yield f"{name} needs {[each.name for each in parameters if each.default is each.empty]}"


def members(kind):
    """A class's own public methods and properties, as functions."""
    for base in kind.__mro__:
        if base.__module__.startswith("headrace."):
            for name, member in [*vars(base).items()]:
                function = getattr(member, "fget", None) or getattr(member, "func", None) or member
                function = getattr(function, "__func__", function)
                if not name.startswith(("_", "model_")) and inspect.isfunction(function):
                    yield name, function


def fields(kind):
    hints = typing.get_type_hints(kind)
    return {name: hint for name, hint in hints.items() if not name.startswith(("_", "model_"))}


def _classes_in(hint):
    if isinstance(hint, type) and hint.__module__.startswith("headrace."):
        yield hint
    for part in typing.get_args(hint):
        yield from _classes_in(part)


def public_things():
    """The exported names, and every class that a program can get from them."""
    found, pending = {}, [getattr(headrace, name) for name in headrace.__all__]
    while pending:
        if (thing := pending.pop()).__name__ in found:
            continue
        found[thing.__name__] = thing
        functions = [function for _, function in members(thing)] if isinstance(thing, type) else [thing]
        hints = [typing.get_type_hints(each).get("return") for each in functions]
        hints += fields(thing).values() if isinstance(thing, type) else []
        pending += [kind for hint in hints for kind in _classes_in(hint)]
    return found


def python_names():
    yield from (f"import {name}" for name in headrace.__all__)
    for name, thing in public_things().items():
        if not isinstance(thing, type):
            yield from _parameters(name, thing)
            continue
        yield from (f"{name}.{field}" for field in fields(thing))
        for member, function in members(thing):
            yield from _parameters(f"{name}.{member}", function)
        if issubclass(thing, enum.Enum):
            yield from (f"{name}.{each.name} = {each.value}" for each in thing)
        elif issubclass(thing, Exception):
            yield f"{name} is a {thing.__base__.__name__} with exit_code {thing.exit_code}"
        elif issubclass(thing, tuple):
            yield f"{name} unpacks to {thing._fields}"
        elif name.endswith("Builder"):
            yield from _parameters(name, thing.__init__)
        elif issubclass(thing, pydantic.BaseModel):
            yield f"{name} needs {[key for key, field in thing.model_fields.items() if field.is_required()]}"


def commands_and_settings():
    from flows import definitions

    for command in (name for name in app if not name.startswith("-")):
        yield f"headrace {command}"
        for argument in app[command].assemble_argument_collection():
            yield from (f"headrace {command} {flag}" for flag in argument.names)
    for group, options in GROUPS.items():
        for key, default in options().model_dump(mode="json").items():
            yield f"setting {group}.{key} defaults to {json.dumps(default)}"
            for mark in options.model_fields[key].metadata:  # stored runs keep it, and upgrading.md tells of the change
                if isinstance(mark, ChangedDefault):
                    yield f"setting {group}.{key} defaults to {json.dumps(mark.earlier)}"
            yield from (f"setting {key}={choice}" for choice in _choices(options.model_fields[key].annotation))
    yield from (f"preset {name}" for name in PRESETS)
    for each in yaml.safe_load(pathlib.Path(definitions.__file__).parents[1].joinpath("prefect.yaml").read_text())[
        "deployments"
    ]:
        flow = getattr(definitions, each["entrypoint"].replace(":", ".").rpartition(".")[2])
        yield from (f"deployment {flow.name}/{each['name']} takes {name}" for name in flow.parameters.properties)


def _keys(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", inner)
    elif isinstance(value, list | tuple | Iterator):
        for inner in value:
            yield from _keys(f"{path}[]", inner)


def json_keys(folder):
    """Of what each command really answers. `sweep` and `compile` need more, and their own tests hold their keys."""

    def output(line):
        command, bound, _ = app.parse_args(line.split())
        return command(*bound.args, **bound.kwargs).fields

    settings = SETTINGS | {"dataset_path": "data", "base_output_directory": "runs", "steps": 2}
    given = " ".join(["tiny", *(f"{key}={value}" for key, value in settings.items())])
    with contextlib.chdir(folder):
        for name, texts in {"train": documents(80, 0) * 2, "held": documents(10, 1)}.items():
            pathlib.Path(f"{name}.txt").write_text("\n".join(texts))
        pathlib.Path("old.yml").write_text("steps: 7\nhardware: tpu\n")
        yield from _keys("json convert", output("convert train.txt --to data --name corpus --validation held.txt"))
        yield from _keys("json retrain", summary := output(f"retrain {given}"))
        run = pathlib.Path(summary["run_dir"])
        for name in ("metrics.jsonl", "evaluations.jsonl"):
            yield from _keys(f"json {name}", json.loads((run / name).read_text().splitlines()[0]))
        lines = [f"{command} {given}" for command in ("discover", "validate", "tokenizer", "batches", "config")]
        lines += [f"{command} {run}" for command in ("logs", "cancel", "promote", "generate", "export --to out")]
        lines += ["inspect data/*/*/*train* -n 1", "migrate old.yml", "runs", f"runs --compare {run.name} {run.name}"]
        for line in [*lines, f"train tiny {_ON_GS} {_CLOUD} --dry-run"]:
            answer = output(line)
            for request in answer.get("requests", []):
                request["body"] = {}  # its keys are Google's
            yield from _keys(f"json {line.split()[0]}", answer)


def surface(folder):
    return {*python_names(), *commands_and_settings(), *json_keys(folder)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pathlib.Path(sys.argv[1]).write_text("".join(f"{line}\n" for line in sorted(surface(scratch))))
