"""A conversation's token ids, and which of them are the assistant's.

The template gives no help in finding those. The conversation is rendered a second time, with a placeholder for each of
the assistant's turns, and what then stands between two placeholders is not the assistant's. Prefixes would not do,
since some templates rewrite earlier turns.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import operator
import re
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
import tokenizers

from headrace.chat.coverage import THOUGHT_TAGS, fully_written
from headrace.chat.template import RefusedError, Template
from headrace.datasets.tuning_records import Conversation
from headrace.errors import SettingsError
from headrace.formats.conversations import Message
from headrace.formats.interface import Integers, Mask
from headrace.tokenizers.conversion import as_huggingface
from headrace.tokenizers.tokenizer import Tokenizer, chat_of, end_ids_of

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


class Encoded(NamedTuple):
    ids: Integers
    is_target: Mask
    target_bytes: int  # of the assistant's words
    unwritten_tokens: int = 0  # of earlier answers, which the template leaves out of a prompt
    is_rewritten: bool = False  # so that the template loses nothing


def _copy(tokenizer: tokenizers.Tokenizer, **changes: object) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | changes))


@cachetools.cached(cachetools.LRUCache(1), lambda each: each.fingerprint, threading.Lock())  # type: ignore[untyped-decorator]
def _converted(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """Kept, since a run makes several encoders and a large vocabulary takes seconds."""
    # Its post-processor would leave spaces out of the tokens' offsets.
    return _copy(as_huggingface(tokenizer, for_chat=True), post_processor=None)


class ChatEncoder:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (chat := chat_of(tokenizer)).template:
            raise SettingsError(
                "The tokenizer has no chat template, which conversations need. Give chat_template_path: a Jinja "
                "file, or a Hugging Face model that has one."
            )
        self._parsing = _converted(tokenizer)
        ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        named = {name: self._parsing.id_to_token(id) for name, id in ends.items() if id is not None}
        added = self._parsing.get_added_tokens_decoder().values()
        self._added = [each.content for each in added if each.content.strip()]
        self._chat, self._named_tokens = chat, named | chat.named_tokens
        self._turns_under = functools.lru_cache(64)(self._find_turns)
        self._turns = self._turns_under(False, "{}")
        # Not every tokenizer calls the tokens that frame a turn special.
        framing = self._turns.framing
        markers = [each.content for each in added if each.special or (each.content.strip() and each.content in framing)]
        self._markers = sorted({*markers} - {*THOUGHT_TAGS}, key=lambda each: (-len(each), each))
        self._marker = re.compile("|".join(map(re.escape, self._markers)) or "(?!)")
        self._marker_start = re.compile(f"(?=(?:{self._marker.pattern})).", re.DOTALL)  # finds overlapping ones too
        self._spells = tokenizer.special_tokens_in_text == "spell"
        self.bos_id = tokenizer.bos_id
        self.ending, marker = self._turns.ending, self._turns.end_marker
        self.end_id: int | None = self._parsing.token_to_id(marker) if marker else None
        self.end_ids = end_ids_of(tokenizer) | (set() if self.end_id is None else {self.end_id})

    @property
    def own_ids(self) -> list[int]:
        """Of the added tokens that the template writes."""
        source = self._chat.template + self._chat.tool_template
        written = (
            source + self._turns.framing + "".join(text for name, text in self._named_tokens.items() if name in source)
        )
        return sorted(self._parsing.token_to_id(each) for each in self._added if each in written)

    def _find_turns(self, with_tools: bool, options: str) -> Turns:
        source = (with_tools and self._chat.tool_template) or self._chat.template
        return Turns(Template(source, self._named_tokens | json.loads(options)), self._added)

    @functools.cached_property
    def _spelling(self) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
        """For the start of a text, which may get a space before it, and for what follows a marker."""
        content = json.loads(self._parsing.to_str())
        marked = [each | {"special": each["content"] in self._markers} for each in content["added_tokens"]]
        splitting = json.dumps(content["pre_tokenizer"])
        both = splitting, splitting.replace('"prepend_scheme": "first"', '"prepend_scheme": "never"')
        first, later = (_copy(self._parsing, added_tokens=marked, pre_tokenizer=json.loads(each)) for each in both)
        first.encode_special_tokens = later.encode_special_tokens = True
        return first, later

    def _broken_up(self, value: Any, breaker: str) -> Any:
        """With `breaker` inside each marker, so that only the template's own are whole."""
        if isinstance(value, str):
            return self._marker_start.sub(lambda typed: typed[0] + breaker, value)
        if isinstance(value, dict):
            return {self._broken_up(key, breaker): self._broken_up(each, breaker) for key, each in value.items()}
        return [self._broken_up(each, breaker) for each in value] if isinstance(value, list) else value

    def _made_safe(self, conversation: Conversation) -> tuple[Conversation, str, str]:
        """With the breaker, unless typed markers are to be read as tokens, and another unused character."""
        parts = [conversation.messages, [*conversation.tools], dict(conversation.chat_template_kwargs)]
        said = json.dumps(parts, ensure_ascii=False)
        breaker = unused_character(said)
        if not self._spells or not self._marker.search(said):
            return conversation, "", breaker
        messages, tools, options = self._broken_up(parts, breaker)
        safe = conversation._replace(messages=messages, tools=tools, chat_template_kwargs=options)
        return safe, breaker, unused_character(said, breaker)

    def _spelled(self, text: str, is_first: bool) -> list[tuple[int, int, int]]:
        """Each token's id, start and end. A unigram model finds a marker by itself, and then gets it in characters."""
        spelling = self._spelling[not is_first]
        found, encoding = [], spelling.encode(text, add_special_tokens=False)
        for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (marker := self._parsing.id_to_token(id)) in self._markers and marker in text[start:end]:
                found += [(each.id, start, end) for letter in marker for each in spelling.model.tokenize(letter)]
            else:
                found.append((id, start, end))
        return found

    def _tokens(self, text: str, breaker: str) -> Integers:
        """[token, (id, start, end)], with the places counted in the text without its breakers."""
        if not breaker or breaker not in text:
            encoding = self._parsing.encode(text, add_special_tokens=False)
            return np.column_stack([encoding.ids, np.reshape(encoding.offsets, (-1, 2))]).astype(np.int64)
        found, place = [], 0
        for number, part in enumerate(re.split(f"({self._marker.pattern})", text)):
            part = part.replace(breaker, "")
            own = [(self._parsing.token_to_id(part), 0, len(part))] if number % 2 else self._spelled(part, not number)
            found += [(id, place + start, place + end) for id, start, end in own]
            place += len(part)
        return np.array(found).reshape(-1, 3)

    def _turns_of(self, conversation: Conversation) -> Turns:
        try:
            return self._turns_under(bool(conversation.tools), json.dumps(conversation.chat_template_kwargs))
        except SettingsError as error:
            raise RefusedError(f"with its tools and chat_template_kwargs: {error}") from error

    def encode(self, conversation: Conversation) -> Encoded:
        """Raises `RefusedError`."""
        conversation, breaker, hidden = self._made_safe(conversation)
        finder = self._turns_of(conversation)
        template = dataclasses.replace(finder.template, tools=conversation.tools, hidden=hidden)
        written, unwritten = fully_written(template, conversation)
        text, turns = finder.find(template, written.messages)
        turns = [turn for turn in turns if turn.message in written.taught]
        ids, starts, ends = self._tokens(text, breaker).T
        spans = np.array([(turn.start, turn.end) for turn in turns], np.int64).reshape(-1, 2)
        if breaker:
            spans -= np.searchsorted([found.start() for found in re.finditer(breaker, text)], spans)
        is_target = np.zeros(len(ids), bool)
        for first, stop in zip(ends.searchsorted(spans[:, 0], "right"), starts.searchsorted(spans[:, 1]), strict=True):
            is_target[first:stop] = True
        size = sum(len(text[turn.start : turn.words_end].replace(breaker, "").encode()) for turn in turns)
        left_out = sum(len(self._tokens(part.text, breaker)) for part in unwritten)
        return Encoded(ids.astype(np.int32), is_target, size, left_out, written is not conversation)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant's next turn begins."""
        conversation, breaker, _ = self._made_safe(Conversation.of(messages))
        return list(self._tokens(self.render(conversation.messages, prompts=True), breaker)[:, 0].tolist())

    def render(self, messages: Sequence[Message], prompts: bool) -> str:
        return self._turns.template.render(messages, prompts)

    def decode(self, ids: Sequence[int]) -> str:
        """With the markers."""
        return str(self._parsing.decode([int(id) for id in ids], skip_special_tokens=False))
