"""Writes docs/python.md from the docstrings: `python -m tests.releases.reference`."""

import enum
import inspect
import pathlib
import re
import typing

import pydantic

import headrace
from tests.releases.surface import fields, members

PAGE = pathlib.Path(__file__).parents[2] / "docs/python.md"
_INTRODUCTION = """# Python reference

These are all the public names of `import headrace`, and each keeps working in later releases.
[Your own training loop](guides/own-loop.md) shows them together. This page is made from the docstrings.
"""


def _plain(text):
    """Without the modules that types live in."""
    text = re.sub(r"numpy\.ndarray\[.*?numpy\.dtype\[.*?\]\]", "ndarray", text)
    return re.sub(r"<class '(.*?)'>", r"\1", re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])", "", text)).replace("'", '"')


def _signature(name, function):
    signature = inspect.signature(function)
    kept = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name not in ("self", "cls")
    ]
    shown = signature.replace(parameters=kept, return_annotation=signature.empty)
    result = typing.get_type_hints(function).get("return", type(None))
    if name[0].isupper() or result is type(None):
        return _plain(f"{name}{shown}")
    return _plain(f"{name}{shown} -> {result}")


def _prose(thing):
    """Its own docstring, with its example as code."""
    text = inspect.cleandoc(vars(thing).get("__doc__") or "" if isinstance(thing, type) else thing.__doc__ or "")
    if text.startswith(f"{thing.__name__}("):  # a named tuple's own
        return ""
    text, prompt, example = text.partition(">>> ")
    return f"{text}```python\n{prompt}{example}\n```" if example else text


def _class(name, kind):
    builds = name.endswith("Builder")
    yield f"### {name}" + (f"\n\n`{_signature(name, kind.__init__)}`" if builds else "")
    yield _prose(kind)
    if issubclass(kind, Exception):
        yield f"It is a kind of `{kind.__base__.__name__}`, and ends a command with status {kind.exit_code}."
    elif issubclass(kind, enum.Enum):
        yield f"Its values are {', '.join(f'`{each.value}`' for each in kind)}."
    elif names := [*(kind.model_fields if issubclass(kind, pydantic.BaseModel) else fields(kind))]:
        lead = "It takes these [settings](settings.md)" if name.endswith("Options") else "Its fields are"
        yield f"{lead}: {', '.join(f'`{each}`' for each in names)}."
    described, others = [], []
    inherited = {name for name, _ in members(headrace.PipelineBuilder)} if name == "TfdsPipelineBuilder" else ()
    for member, function in members(kind):
        found = inspect.getattr_static(kind, member)
        is_value = inspect.isdatadescriptor(found) or hasattr(found, "func")
        shown, text = (
            member if is_value else _signature(member, function),
            " ".join(_prose(function).partition("```")[0].split()),
        )
        if member not in inherited:
            inherited = {*inherited, member}
            (described if text else others).append(f"- `{shown}`: {text}" if text else f"`{shown}`")
    yield "\n".join(described)
    yield f"It also has {', '.join(others)}." if others else ""


def _section(name, thing):
    if not isinstance(thing, type):
        return "Functions"
    if issubclass(thing, Exception):
        return "Errors"
    return (
        "What you make" if name.endswith(("Builder", "Options", "Rule")) and name != "RemovedByRule" else "What you get"
    )


def reference():
    things, blocks = {name: getattr(headrace, name) for name in sorted(headrace.__all__)}, [_INTRODUCTION.strip()]
    for section in ("Functions", "What you make", "What you get", "Errors"):
        blocks.append(f"## {section}")
        for name, thing in things.items():
            if _section(name, thing) == section == "Functions":
                blocks += [f"### {name}", f"`{_signature(name, thing)}`", _prose(thing)]
            elif _section(name, thing) == section:
                blocks += _class(name, thing)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
