"""Renders a chat template as transformers does. A template is code, so it runs in a sandbox."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2

from headrace.chat.sandbox import OverBudgetError, Sandbox, budget_for
from headrace.errors import SettingsError
from headrace.formats.conversations import Message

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
        return environment.metered(unmarked)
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
