"""Renders a chat template as transformers does. A template is code, so it runs in a sandbox.

The sandbox has a budget of work. It counts and does not time, so every host judges alike.
"""

import contextlib
import contextvars
import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from headrace.errors import SettingsError
from headrace.formats.conversations import Message

# Each is a base, and so much more for each character of the conversation.
_STEPS, _CHARACTERS = (200_000, 10), (16_000_000, 200)
_MOST_BITS = 4096  # of a number


class OverBudgetError(Exception):
    pass


@dataclasses.dataclass
class _Budget:
    steps: int
    characters: int

    def require(self, characters: float) -> None:
        if characters > self.characters:
            raise OverBudgetError("it builds far more text than the conversation holds")


_BUDGET: contextvars.ContextVar[_Budget] = contextvars.ContextVar("template budget")


@contextlib.contextmanager
def budget_for(characters: int) -> Iterator[None]:
    token = _BUDGET.set(_Budget(*(base + each * characters for base, each in (_STEPS, _CHARACTERS))))
    try:
        yield
    except RecursionError:
        raise OverBudgetError("it calls itself without end") from None
    finally:
        _BUDGET.reset(token)


def _size(value: Any) -> int:
    """A number may be meant as a width or a count."""
    return len(value) if isinstance(value, Sized) else abs(value) if isinstance(value, int) else 0


@jinja2.pass_context  # which keeps Jinja from computing a constant while it compiles
def _spend(_: Any, value: Any) -> Any:
    budget = _BUDGET.get()
    budget.steps -= 1
    if budget.steps < 0:
        raise OverBudgetError("it takes far more steps than the conversation needs")
    if isinstance(value, str | list | tuple):
        budget.require(len(value))
        budget.characters -= len(value)
    return value


def _require_room(name: str, subject: Any, arguments: Any) -> None:
    """Before a method or a filter runs, since afterwards the memory is gone."""
    size: float = max(map(_size, arguments), default=0)
    if name == "replace" and isinstance(subject, str) and len(arguments) > 1:
        size = subject.count(str(arguments[0])) * _size(arguments[1])
    elif name == "format" and isinstance(subject, str):
        size = max([size, *map(float, re.findall(r"[%:][-+<>^#0 .]*(\d+)", subject))])
    elif name == "join" and isinstance(subject, Sized):
        size *= len(subject)
    _BUDGET.get().require(size)


class _Metered(NodeTransformer):
    """Charges each turn of a loop, and whatever is computed or written."""

    @staticmethod
    def _charged(node: nodes.Node) -> nodes.Expr:
        return nodes.Filter(node, "spend", [], [], None, None, lineno=node.lineno)

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.Output):
            node.nodes = [*map(self._charged, node.nodes)]
        elif isinstance(node, nodes.For):
            node.test = self._charged(node.test or nodes.Const(True, lineno=node.lineno))
        elif isinstance(node, nodes.Assign):
            node.node = self._charged(node.node)
        elif isinstance(node, nodes.Call | nodes.Filter):
            node.args = [*map(self._charged, node.args)]
        return node


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        for name in ("center", "indent", "batch", "slice", "replace", "join", "format"):
            self.filters[name] = self._guarded(name)
        self.filters["spend"] = _spend

    def _guarded(self, name: str) -> Any:
        def guarded(context: Any, subject: Any, *arguments: Any, **named: Any) -> Any:
            _require_room(name, subject, [*arguments, *named.values()])
            return self.call_filter(f"unguarded {name}", subject, arguments, named, context)

        self.filters[f"unguarded {name}"] = self.filters[name]
        return jinja2.pass_context(guarded)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _require_room("format", left, ())
        elif not isinstance(left, int | float) or not isinstance(right, int | float):
            _BUDGET.get().require(_size(left) * _size(right))
        elif isinstance(left, int) and left.bit_length() * (right if operator == "**" else 1) > _MOST_BITS:
            raise OverBudgetError("it computes a number of over a thousand digits")
        return super().call_binop(context, operator, left, right)

    def wrap_str_format(self, value: Any) -> Any:
        if (wrapped := super().wrap_str_format(value)) is not None:
            _require_room("format", value.__self__, ())
        return wrapped

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _spend(context, None)
        if isinstance(subject := getattr(function, "__self__", None), str):
            _require_room(function.__name__, subject, arguments)
        return super().call(context, function, *arguments, **named)


# Some templates write today's date, which would give a resumed run other batches. This is Llama 3's default.
_TODAY = datetime.datetime(2024, 7, 26)
_GENERATION_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class RefusedError(ValueError):
    """The template cannot write this conversation."""


def _refuse(message: str) -> NoReturn:
    raise RefusedError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own escapes for HTML, and sorts."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(16)
def _compiled(source: str) -> jinja2.Template:
    environment = Sandbox()
    environment.filters["tojson"] = _to_json
    # Few templates mark what the assistant generates, so the marks are not relied on.
    unmarked = _GENERATION_MARK.sub(lambda mark: f"{mark[1]}{'endif' if mark[2] else 'if true'}{mark[3]}", source)
    try:
        tree = _Metered().visit(environment.parse(unmarked))
        return environment.from_string(tree.set_environment(environment))
    except jinja2.TemplateSyntaxError as error:
        raise SettingsError(f"The chat template has an error in line {error.lineno}: {error.message}") from error
    except (RecursionError, SyntaxError) as error:
        raise SettingsError("The chat template is nested too deeply to be compiled.") from error


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": as_text(call["function"])}
        return call | {"arguments": _to_json(call["arguments"])}

    return message | {"tool_calls": [*map(as_text, message["tool_calls"])]} if "tool_calls" in message else message


@dataclasses.dataclass(frozen=True)
class Template:
    source: str
    variables: Mapping[str, Any]  # the named tokens, and a record's `chat_template_kwargs`
    tools: Sequence[Any] = ()
    hidden: str = ""  # a character that keeps the template from recognizing a tag, and is left out of the text

    def _render(self, given: dict[str, Any]) -> str:
        with budget_for(len(_to_json([given["messages"], self.tools, dict(self.variables)]))):
            return _compiled(self.source).render({"strftime_now": _TODAY.strftime, **self.variables, **given})

    def render(self, messages: Sequence[Message], prompts: bool = False, checks: bool = True) -> str:
        """`prompts` adds the start of the assistant's next turn. Without `checks`, the template cannot object."""
        given: dict[str, Any] = {"messages": messages, "tools": self.tools or None, "add_generation_prompt": prompts}
        given |= {"documents": self.variables.get("documents"), "raise_exception": _refuse if checks else lambda _: ""}
        try:
            try:
                text = self._render(given)
            except TypeError:  # DeepSeek's templates join a call's arguments to their text
                text = self._render(given | {"messages": [*map(_with_arguments_as_text, messages)]})
        except jinja2.exceptions.SecurityError as error:
            raise SettingsError(f"The chat template does what a template may not: {error}") from error
        except OverBudgetError as error:
            raise RefusedError(f"the chat template is over its limit: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise RefusedError(f"the chat template refuses the conversation: {error}") from error
        return text.replace(self.hidden, "") if self.hidden else text
