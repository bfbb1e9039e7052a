"""Jinja's sandbox, with a budget of work. The budget counts and does not time, so every host judges alike."""

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Iterator, Sized
from typing import Any

import jinja2
import jinja2.sandbox
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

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

    def metered(self, source: str) -> jinja2.Template:
        tree = _Metered().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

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
