"""Finds the assistant's turns in a rendered conversation, with no help from the template.

The conversation is rendered a second time, with a placeholder for each of those turns. What then stands between two
placeholders is not the assistant's. Prefixes would not do, since some templates rewrite earlier turns.
"""

import contextlib
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from headrace.chat.template import RefusedError, Template
from headrace.errors import SettingsError
from headrace.formats.conversations import Message

_QUESTION = {"role": "user", "content": "?"}


class Turn(NamedTuple):
    """In characters."""

    message: int
    start: int
    words_end: int  # the end of the turn follows
    end: int


def unused_character(*texts: str) -> str:
    """Of a plane for private use."""
    return next(each for each in map(chr, range(0x10FF00, 0x100000, -1)) if not any(each in text for text in texts))


def _answer(content: str) -> Message:
    return {"role": "assistant", "content": content}


class Turns:
    def __init__(self, template: Template, markers: Iterable[str]) -> None:
        """`markers` are the tokenizer's added tokens, one of which should end a turn."""
        self.template, placeholder = template, unused_character()
        try:
            before, *after = template.render([_QUESTION, _answer(placeholder)]).split(placeholder)
            question, prompt = (template.render([_QUESTION], prompts=each) for each in (False, True))
        except RefusedError as error:
            raise SettingsError(f"Even for one question and its answer, {error}") from error
        if len(after) != 1:
            raise SettingsError("The chat template does not write an assistant's message exactly once.")
        if not after[0]:
            raise SettingsError("The chat template ends a turn with nothing, so a model could not learn to stop.")
        pattern = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
        first = re.search(pattern, after[0])
        self.end_marker = first[0] if first else None
        self.ending = after[0][: first.end()] if first else after[0].rstrip() or after[0]
        # What a model has to write between the generation prompt and its answer, such as Qwen3's empty thoughts.
        shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, before, prompt)))
        self._lead = before[shared:] if prompt != question else ""
        # What stands between messages, but not what opens only the last answer, such as `<think>`.
        self.framing = "".join(self._after_an_answer(role, placeholder) for role in ("user", "tool"))

    def _after_an_answer(self, role: str, placeholder: str) -> str:
        messages = [_QUESTION, _answer(placeholder), _QUESTION | {"role": role, "tool_call_id": "123456789"}]
        with contextlib.suppress(RefusedError):
            text = self.template.render(messages, checks=False)
            return text if role == "user" else text.partition(placeholder)[2]
        return ""

    def _between(self, template: Template, text: str, messages: Sequence[Message]) -> list[str]:
        placeholder = unused_character(text, template.hidden)
        emptied = [_answer(placeholder) if each["role"] == "assistant" else each for each in messages]
        # A turn that only called a tool now speaks, which a check of the turns' order may not like.
        return template.render(emptied, checks=False).split(placeholder)

    def _end_before(self, rest: str, text: str, start: int) -> int:
        """By what follows the turn if anything does, since a call to a tool may end on another token."""
        if rest.strip():
            return text.find(rest, start)
        found = text.find(self.ending + rest, start)
        return found + len(self.ending) if found >= 0 else -1

    def find(self, template: Template, messages: Sequence[Message]) -> tuple[str, list[Turn]]:
        """The conversation's text, and the assistant's turns in it. `template` is this one, with its tools."""
        text = template.render(messages)
        own = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        if not own:
            return text, []
        first, *others = self._between(template, text, messages)
        first = first.removesuffix(self._lead)
        first = first if text.startswith(first) else first.rstrip(" ")  # a space before words, but not before a call
        start, turns = len(first), []
        for number, (message, after) in enumerate(zip(own, others, strict=False), 1):
            rest = after.removeprefix(self.ending)
            if number == len(others):
                end = len(text) - len(rest) if text.endswith(rest) else -1
            else:
                rest = rest.removesuffix(self._lead)
                end = self._end_before(rest.rstrip(" "), text, start)
                rest = rest if text.startswith(rest, max(end, 0)) else rest.rstrip(" ")
            if end < start:
                break
            words = text[start:end].removesuffix(self.ending)
            turns.append(Turn(message, start, start + len(words), end))
            start = end + len(rest)
        if not text.startswith(first) or not len(turns) == len(own) == len(others):
            raise RefusedError("the assistant's turns cannot be told apart in what the chat template writes")
        return text, turns
