"""The one reader of tuning data. It gives a record's columns their meaning by name, and leaves one form.

A conversation is a list of messages or, if there is more to it, an object with `messages`, `tools` and
`chat_template_kwargs`. Text that needs no template is an object with `prompt` and `completion`. A preference pair is
a prompt and two sides, which are strings or conversations.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headrace.errors import listed
from headrace.formats.conversations import (
    THOUGHTS,
    MalformedError,
    Message,
    as_document,
    is_structure,
    messages_in,
    parsed,
    structure_of,
)
from headrace.limits import MAX_CONVERSATION_BYTES

Meanings = dict[str, str]  # by column
PAIR = ("prompt", "chosen", "rejected")
TEXT = "text"

_COLUMNS = {
    "messages": "messages conversations conversation",
    "prompt": "prompt",
    "completion": "completion",
    "instruction": "instruction question query",
    "input": "input context",
    "output": "output response answer",
    "history": "history",
    "chosen": "chosen chosen_response preferred_output",
    "rejected": "rejected rejected_response non_preferred_output",
    "label": "label kto_tag",
    TEXT: "text",
    "system": "system system_prompt",
    "tools": "tools functions",
    "chat_template_kwargs": "chat_template_kwargs",
}
MEANINGS: Meanings = {name: meaning for meaning, names in _COLUMNS.items() for name in names.split()}
QUESTIONS = ("instruction", "prompt", "input", "messages")
_ANSWERS = ("output", "completion")
_FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")
_BESIDE = ("system", *_FOR_THE_TEMPLATE)  # read whichever columns are named


class ShapeError(MalformedError):
    """The columns say nothing, or more than one thing."""


class Record(NamedTuple):
    documents: list[bytes]
    shape: str


def _of(*wanted: str) -> Meanings:
    return {name: meaning for name, meaning in MEANINGS.items() if meaning in wanted}


def without_side_columns(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if MEANINGS.get(name) not in _BESIDE)


def in_pair_order(names: Sequence[str]) -> tuple[str, ...]:
    """A name that says which part it is takes that place, and the others keep their order."""
    if len(names) not in (2, 3):
        return tuple(names)
    places: dict[str, str] = {}
    for name in names:
        said = {*re.split(r"[\W_]+", name.lower()), MEANINGS.get(name)}
        said = {"prompt" if each in ("instruction", "messages") else each for each in said}
        if len(parts := said & {*PAIR[-len(names) :]}) == 1:
            places.setdefault(str(parts.pop()), name)
    others = (name for name in names if name not in places.values())
    return tuple(places.get(part) or next(others, names[-1]) for part in PAIR[-len(names) :])


def meanings_of_a_pair(columns: Sequence[str], are_named: bool) -> Meanings:
    """`columns` are in their order."""
    beside = _of(*_BESIDE, "history")
    if not are_named:
        return _of(*QUESTIONS, "chosen", "rejected") | beside
    named = dict(zip(columns, PAIR[-len(columns) :], strict=True))
    if len(columns) == 2 or columns[0] == "prompt":
        return _of(*QUESTIONS) | beside | named
    first = MEANINGS.get(columns[0], "")
    meaning = first if first in QUESTIONS else "prompt"
    return (_of("input") if meaning == "instruction" else {}) | beside | named | {columns[0]: meaning}


def meanings_of_a_conversation(named: Sequence[str]) -> Meanings:
    """One named column holds messages, whatever it is called. Of several, unknown ones are the question and the
    answer."""
    names = without_side_columns(named)
    if not names:
        return {name: meaning for name, meaning in MEANINGS.items() if meaning not in ("chosen", "rejected")}
    if len(names) == 1:
        return _of(*_BESIDE) | {names[0]: "messages"}
    roles = {"instruction": ("prompt", "instruction", "messages"), "input": ("input",), "output": _ANSWERS}
    parts = (*QUESTIONS, *_ANSWERS, "history")
    known = {name: MEANINGS[name.lower()] for name in names if MEANINGS.get(name.lower()) in parts}
    free = [role for role, taken_by in roles.items() if not {*taken_by} & {*known.values()}]
    unknown = [name for name in names if name not in known]
    if len(free) > len(unknown) and "input" in free:
        free.remove("input")
    meanings = known | dict(zip(unknown, free[len(free) - len(unknown) :], strict=False))
    is_alpaca = "instruction" in known.values() and "input" not in meanings.values()
    return _of(*_BESIDE, "history", "input" if is_alpaca else "") | meanings


class _Fields:
    """A record's values by their meaning. A column that is empty says nothing."""

    def __init__(self, values: Mapping[str, bytes | None], meanings: Meanings) -> None:
        self._values: dict[str, dict[str, Any]] = {}
        self.present = {meanings[name] for name, value in values.items() if value is not None}
        self.used: list[str] = []
        for name, document in values.items():
            if document and len(document) > MAX_CONVERSATION_BYTES:
                raise MalformedError(f"its {name!r} is over the limit of {MAX_CONVERSATION_BYTES >> 20} MiB")
            if document:
                value = structure_of(document) if is_structure(document) else document.decode(errors="surrogateescape")
                self._add(meanings[name], name, value)

    def _add(self, meaning: str, name: str, value: Any) -> None:
        if isinstance(value, dict) and "messages" in value and meaning not in _FOR_THE_TEMPLATE:
            for key in _FOR_THE_TEMPLATE:
                self._add(key, f"{name}.{key}", value.get(key))
            value = value["messages"]
        if value:
            self._values.setdefault(meaning, {})[name] = value

    def has(self, *meanings: str) -> bool:
        return any(meaning in self._values for meaning in meanings)

    def peek(self, meaning: str) -> list[Any]:
        return [*self._values.get(meaning, {}).values()]

    def columns(self, meaning: str) -> list[str]:
        return [*self._values.get(meaning, {})]

    def take(self, meaning: str) -> Any:
        found = self._values.get(meaning, {})
        first = next(iter(found.values()), None)
        if any(value != first for value in found.values()):
            raise ShapeError(f"the columns {' and '.join(map(repr, found))} differ, and either could be the {meaning}")
        self.used += found
        return first

    def text(self, meaning: str) -> str:
        if not isinstance(value := self.take(meaning) or "", str):
            raise MalformedError(f"its {self.used[-1]!r} is not text")
        return value

    def structure(self, meaning: str, otherwise: str) -> Any:
        return parsed(value, otherwise) if isinstance(value := self.take(meaning), str) else value


def _turn(role: str, content: str) -> Message:
    return {"content": content, "role": role}


def _as_messages(value: Any, role_of_a_string: str) -> list[Message]:
    if isinstance(value, str):
        return [_turn(role_of_a_string, value)]
    return messages_in([value] if isinstance(value, dict) else value)


def _history(fields: _Fields) -> list[Message]:
    """LLaMA-Factory's pairs of a question and its answer, or messages."""
    earlier = fields.structure("history", "its history is text, and no list") or []
    if isinstance(earlier, list) and all(isinstance(each, list) and len(each) == 2 for each in earlier):
        earlier = [
            _turn(role, text) for each in earlier for role, text in zip(("user", "assistant"), each, strict=True)
        ]
    return messages_in(earlier) if earlier else []


def _question(fields: _Fields, meaning: str) -> list[Message]:
    """A prompt or an instruction, with its input and its history."""
    if meaning == "messages":
        return messages_in(fields.structure(meaning, "it is text, and no list of messages"))
    asked = fields.take(meaning)
    if isinstance(asked, str) and meaning != "input" and fields.has("input"):
        given = fields.text("input")
        asked = asked if meaning == "prompt" and given in asked else f"{asked}\n{given}"
    return _history(fields) + _as_messages(asked, "user")


def _with_system(fields: _Fields, messages: list[Message]) -> list[Message]:
    """A conversation's own system message comes before the column's, as in LLaMA-Factory."""
    if not fields.has("system") or (messages and messages[0]["role"] in ("system", "developer")):
        return messages
    return _as_messages(fields.take("system"), "system") + messages


def _for_the_template(fields: _Fields) -> dict[str, Any]:
    not_tools, not_options = "its tools are no list of objects", "its chat_template_kwargs are no object"
    tools = fields.structure("tools", not_tools) or []
    tools = tools if isinstance(tools, list) else [tools]
    tools = [parsed(each, not_tools) if isinstance(each, str) else each for each in tools]
    if not all(isinstance(each, dict) and not each.keys() & {"role", "from"} for each in tools):
        raise MalformedError(not_tools)
    if not isinstance(options := fields.structure("chat_template_kwargs", not_options) or {}, dict):
        raise MalformedError(not_options)
    return {key: value for key, value in zip(_FOR_THE_TEMPLATE, (tools, options), strict=True) if value}


def _document(messages: list[Message], beside: Mapping[str, Any]) -> bytes:
    return as_document({"messages": messages, **beside} if beside else messages)


def _needs_no_template(fields: _Fields, *parts: str) -> bool:
    """Strings under TRL's names are ready as they are, unless the record has something that only a template writes."""
    are_strings = all(isinstance(value, str) for part in parts for value in fields.peek(part))
    return are_strings and not fields.present & {*_BESIDE} and not fields.has("history", "input", "instruction")


def _answered(fields: _Fields, question: str, answer: str) -> list[Message]:
    asked = _question(fields, question)
    if question == "messages" or isinstance(fields.peek(question)[0], list):  # their own answers are only context
        asked = [each | {"weight": 0} if each["role"] == "assistant" else each for each in asked]
    return messages_in(asked + _as_messages(fields.take(answer), "assistant"))


def _words(value: Any) -> str:
    return "\n".join(each["content"] for each in _as_messages(value, "user")).strip()


def _require_within(fields: _Fields, part: str, whole: str, text: str | None = None) -> None:
    """Many datasets keep both a finished text and what it was made from. Two that differ leave the choice open."""
    if not fields.has(part) or not fields.has(whole):
        return
    if _words(fields.peek(part)[0]) not in (_words(fields.peek(whole)[0]) if text is None else text):
        names = [name for meaning in (whole, part) for name in fields.columns(meaning)]
        raise ShapeError(f"the columns {' and '.join(map(repr, names))} differ, and either could be meant")


def _conversation(fields: _Fields) -> list[Message] | dict[str, str]:
    """Messages, or a prompt and its completion."""
    if isinstance(held := next(iter(fields.peek("messages")), None), dict) and held.keys() == {"prompt", "completion"}:
        return {key: str(value) for key, value in fields.take("messages").items()}  # it is in that form already
    if "false" in fields.peek("label"):
        raise ShapeError(f"{fields.columns('label')[0]!r} marks an answer as one to avoid, which use_sft would teach")
    question, answer = (next(filter(fields.has, each), None) for each in (QUESTIONS, _ANSWERS))
    if fields.has("messages"):
        messages = _question(fields, "messages")
        if answer and messages[-1]["role"] != "assistant":
            return _answered(fields, "messages", answer)
        if answer and question != "messages":
            _require_within(fields, answer, "messages", _words(messages))
        return messages
    _require_within(fields, "instruction", "prompt")
    _require_within(fields, "output", "completion")
    if answer == "completion" and "prompt" in fields.present and _needs_no_template(fields, "prompt", answer):
        return {"prompt": fields.text("prompt"), "completion": fields.text(answer)}
    if question and answer:
        return _answered(fields, question, answer)
    if fields.present & {*_ANSWERS} and fields.present & {*QUESTIONS}:
        raise MalformedError(f"its {'answer' if question else 'question'} is empty")
    if "messages" in fields.present:
        raise MalformedError("it has no messages")
    if fields.present - {"label"} == {TEXT}:
        return {"prompt": "", "completion": fields.text(TEXT)}
    raise ShapeError("the record has neither messages, nor a question or prompt with its answer")


def _shape(fields: _Fields, kind: str) -> str:
    return f"{kind} from {listed([*dict.fromkeys(fields.used)])}"


def read_conversation(values: Mapping[str, bytes | None], meanings: Meanings, tools_apart: bool = False) -> Record:
    fields = _Fields(values, meanings)
    if isinstance(held := _conversation(fields), dict):
        return Record([as_document(held)], _shape(fields, "completions") if held["prompt"] else TEXT)
    messages, beside = _with_system(fields, held), _for_the_template(fields)
    apart = [as_document(beside.pop("tools", []))] if tools_apart else []
    return Record([_document(messages, beside), *apart], _shape(fields, "conversations"))


def _prompt_of_a_pair(fields: _Fields, sides: list[list[Message]]) -> list[Message]:
    if all(side[0]["role"] != "assistant" for side in sides):  # they hold it, and a string beside them is a label
        return _question(fields, "prompt") if any(isinstance(each, list) for each in fields.peek("prompt")) else []
    if fields.has("messages") and (messages := _question(fields, "messages"))[-1]["role"] != "assistant":
        return messages
    _require_within(fields, "instruction", "prompt")
    question = next(filter(fields.has, QUESTIONS), None)
    return _question(fields, question) if question else []


def _whole_sides(fields: _Fields) -> list[list[Message]] | None:
    """Each side as a whole conversation. None if they are strings that need no template."""
    if not fields.present >= {"chosen", "rejected"}:
        raise ShapeError("the record has no chosen and rejected answer")
    given = [fields.take("chosen"), fields.take("rejected")]
    are_strings = all(isinstance(each or "", str) for each in given)
    if are_strings and not fields.has(*QUESTIONS, *_BESIDE):
        return None
    if are_strings and _needs_no_template(fields, "prompt") and not fields.has("messages"):
        return None
    sides = [_as_messages(each or ("" if are_strings else []), "assistant") for each in given]
    prompt = _prompt_of_a_pair(fields, sides)
    return [_with_system(fields, side if side[: len(prompt)] == prompt else prompt + side) for side in sides]


def _as_it_is(value: Any) -> bytes:
    if isinstance(value or "", str):
        return str(value or "").encode(errors="surrogateescape")
    return as_document(_as_messages(value, "assistant"))


def read_pair(values: Mapping[str, bytes | None], meanings: Meanings, with_prompt: bool) -> Record:
    fields = _Fields(values, meanings)
    sides, beside = _whole_sides(fields), _for_the_template(fields)
    columns = PAIR if with_prompt or not sides else PAIR[1:]
    documents = [_as_it_is(fields.take(part)) for part in columns]
    is_all_there = {meanings.get(name) for name in fields.used} <= {*columns} and any(map(is_structure, documents))
    if sides and not is_all_there:
        documents = [b"", _document(sides[0], beside), as_document(sides[1])][-len(columns) :]
    if not sides and not with_prompt:
        documents = [documents[0] + each for each in documents[1:]]
    return Record(documents, _shape(fields, "pairs of conversations" if sides else "pairs of strings"))


def _is_taught(message: Message) -> bool:
    says_no = any(message.get(key) == 0 for key in ("weight", "loss", "loss_weight", "training", "train"))
    return message["role"] == "assistant" and not says_no and not message.get("masked")


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's files hold the arguments as a string of JSON, which a template would encode again."""
    function = given.get("function", given)
    if isinstance(arguments := function.get("arguments", {}), str):
        arguments = parsed(arguments.strip() or "{}", "a tool call's arguments are not JSON")
    function = function | {"arguments": arguments}
    return given | {"function": function} if "function" in given else function


def _for_any_template(message: Message) -> Message:
    """Templates differ in the key under which they look for thoughts."""
    thoughts = next((each for each in map(message.get, THOUGHTS) if isinstance(each, str) and each.strip()), None)
    own: Message = dict.fromkeys(THOUGHTS, thoughts) if thoughts else {}
    if "tool_calls" in message:
        own["tool_calls"] = [*map(_call, message["tool_calls"])]
    return {key: value for key, value in message.items() if key not in THOUGHTS} | own


class Conversation(NamedTuple):
    messages: list[Message]
    taught: frozenset[int]  # the assistant's messages that are targets
    tools: Sequence[Any] = ()
    chat_template_kwargs: Mapping[str, Any] = {}

    @classmethod
    def of(cls, messages: Sequence[Message], first_target: int = 0, **beside: Any) -> "Conversation":
        taught = frozenset(at for at, each in enumerate(messages) if at >= first_target and _is_taught(each))
        return cls([*map(_for_any_template, messages)], taught, **beside)


class Completion(NamedTuple):
    prompt: str
    completion: str


def example_in(documents: Sequence[bytes]) -> Conversation | Completion:
    """What `read_conversation` has left, perhaps after a user's function."""
    columns = ("messages", "tools")
    fields = _Fields(dict(zip(columns, documents, strict=False)), MEANINGS)
    held = _conversation(fields)
    return Completion(**held) if isinstance(held, dict) else Conversation.of(held, **_for_the_template(fields))


def sides_in(documents: Sequence[bytes]) -> list[Conversation]:
    """Of a pair of conversations. The turns that both sides start with are its prompt, and no targets."""
    fields = _Fields(dict(zip(PAIR[-len(documents) :], documents, strict=True)), MEANINGS)
    chosen, rejected = sides = _whole_sides(fields) or [[], []]
    shortest = min(len(chosen), len(rejected))
    shared = next((at for at in range(shortest) if chosen[at] != rejected[at]), max(shortest - 1, 0))
    return [Conversation.of(side, shared, **_for_the_template(fields)) for side in sides]
