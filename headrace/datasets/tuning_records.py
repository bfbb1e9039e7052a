"""The one reader of tuning data. It takes a record's columns by their meaning, and leaves one form.

A conversation is a list of messages or, if there is more to it, an object with `messages`, `tools` and
`chat_template_kwargs`. Text that needs no template is an object with `prompt` and `completion`. A preference pair is
a prompt and two sides, which are strings or conversations.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headrace.datasets.tuning_columns import ANSWERS, FOR_THE_TEMPLATE, MEANINGS, PAIR, QUESTIONS, Meanings
from headrace.errors import listed
from headrace.formats.conversations import (
    PARTLY_TAUGHT,
    THOUGHTS,
    MalformedError,
    Message,
    as_document,
    is_left_untaught,
    is_structure,
    messages_in,
    parsed,
    structure_of,
)
from headrace.limits import MAX_CONVERSATION_BYTES

TEXT = "text"  # the shape of a record that has nothing else
_ARGUMENTS = ("arguments", "parameters", "args")  # of a tool call


class ShapeError(MalformedError):
    """The columns say nothing, or more than one thing."""


class Record(NamedTuple):
    documents: list[bytes]
    shape: str  # for a person: what it is, and from which columns
    has_messages: bool


def _are_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


class Fields:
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
        if meaning in (*PAIR, "completion") and isinstance(value, str) and value.startswith("[{"):
            with contextlib.suppress(MalformedError):  # tables often keep messages as a string of JSON
                value = messages_in(parsed(value, ""))
        if isinstance(value, dict) and "messages" in value and meaning not in FOR_THE_TEMPLATE:
            for key in FOR_THE_TEMPLATE:
                self._add(key, f"{name}.{key}", value.get(key))
            value = value["messages"]
        if meaning in ("input", *ANSWERS) and not isinstance(value, str) and not _are_messages(value):
            value = json.dumps(value, ensure_ascii=False) if value or meaning != "input" else ""  # a structured answer
        if value:
            self._values.setdefault(meaning, {})[name] = value

    def has(self, *meanings: str) -> bool:
        return any(meaning in self._values for meaning in meanings)

    def peek(self, meaning: str) -> Any:
        return next(iter(self._values.get(meaning, {}).values()), None)

    def differing(self, *meanings: str) -> ShapeError:
        names = (repr(name) for meaning in meanings for name in self._values[meaning])
        return ShapeError(f"the columns {' and '.join(names)} differ, and either could be meant")

    def take(self, meaning: str) -> Any:
        found, first = self._values.get(meaning, {}), self.peek(meaning)
        if any(value != first for value in found.values()):
            raise self.differing(meaning)
        self.used += found
        return first

    def text(self, meaning: str) -> str:
        value = self.take(meaning) or ""
        if not isinstance(value, str):
            raise MalformedError(f"its {self.used[-1]!r} is not text")
        return value

    def structure(self, meaning: str, otherwise: str) -> Any:
        value = self.take(meaning)
        return parsed(value, otherwise) if isinstance(value, str) else value

    def words(self, meaning: str) -> str:
        return _words(_as_messages(self.peek(meaning) or "", "user"))

    def require_within(self, part: str, whole: str) -> None:
        """Many datasets keep both a finished text and what it was made from."""
        if self.has(part) and self.has(whole) and self.words(part) not in self.words(whole):
            raise self.differing(whole, part)

    def shape(self, kind: str) -> str:
        return f"{kind} from {listed([*dict.fromkeys(self.used)])}"


def _turn(role: str, content: str) -> Message:
    return {"content": content, "role": role}


def _as_messages(value: Any, role_of_a_string: str) -> list[Message]:
    if isinstance(value, str):
        return [_turn(role_of_a_string, value)]
    return messages_in([value] if isinstance(value, dict) else value)


def _words(messages: list[Message]) -> str:
    return "\n".join(each["content"] for each in messages).strip()


def _history(fields: Fields) -> list[Message]:
    """LLaMA-Factory's pairs of a question and its answer, or messages."""
    earlier = fields.structure("history", "its history is text, and no list") or []
    if isinstance(earlier, list) and all(isinstance(each, list) and len(each) == 2 for each in earlier):
        earlier = [_turn(*turn) for each in earlier for turn in zip(("user", "assistant"), each, strict=True)]
    return messages_in(earlier) if earlier else []


def _question(fields: Fields, meaning: str) -> list[Message]:
    """With its history."""
    if meaning == "messages":
        return messages_in(fields.structure(meaning, "it is text, and no list of messages"))
    asked = fields.take(meaning)
    is_finished = meaning == "input" or (meaning == "prompt" and not fields.has("output"))
    if isinstance(asked, str) and not is_finished and fields.peek("input") not in (None, asked):
        asked = f"{asked}\n{fields.text('input')}"
    return _history(fields) + _as_messages(asked, "user")


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    """A conversation's own system message comes before the column's, as in LLaMA-Factory."""
    if not fields.has("system") or messages[0]["role"] in ("system", "developer"):
        return messages
    return _as_messages(fields.take("system"), "system") + messages


def _beyond(prompt: list[Message], answer: list[Message]) -> tuple[list[Message], list[Message]]:
    """Many datasets repeat the prompt in the answer's column, with its system message or without."""
    asked, said = (each[1:] if each and each[0]["role"] == "system" else each for each in (prompt, answer))
    if not asked or said[: len(asked)] != asked:
        return prompt, answer
    return max(prompt, answer[: len(answer) - len(said) + len(asked)], key=len), said[len(asked) :]


def for_the_template(fields: Fields) -> dict[str, Any]:
    not_tools, not_options = "its tools are no list of objects", "its chat_template_kwargs are no object"
    options = fields.structure("chat_template_kwargs", not_options) or {}
    if not isinstance(options, dict):
        raise MalformedError(not_options)
    tools = fields.structure("tools", not_tools) or options.get("tools") or []
    tools = [
        parsed(each, not_tools) if isinstance(each, str) else each
        for each in (tools if isinstance(tools, list) else [tools])
    ]
    if not all(isinstance(each, dict) and not _are_messages(each) for each in tools):
        raise MalformedError(not_tools)
    options = {key: value for key, value in options.items() if key != "tools"}
    return {key: value for key, value in zip(FOR_THE_TEMPLATE, (tools, options), strict=True) if value}


def _document(messages: list[Message], beside: Mapping[str, Any]) -> bytes:
    return as_document({"messages": messages, **beside} if beside else messages)


def _is_ready_text(fields: Fields, *answers: str) -> bool:
    """Strings under TRL's names are, unless the record has something more that only a template can write."""
    if not all(isinstance(fields.peek(each) or "", str) for each in ("prompt", *answers)):
        return False
    text = "".join(fields.peek(each) or "" for each in ("prompt", *answers))
    has_more = fields.has("history") or for_the_template(fields) or fields.words("system") not in text
    return not has_more and fields.words("thoughts") in text


def _answered(fields: Fields, question: str, answer: str) -> list[Message]:
    asked, said = _beyond(_question(fields, question), _as_messages(fields.take(answer), "assistant"))
    if question == "messages" or not isinstance(fields.peek(question), str):  # their own answers are only context
        asked = [each | {"weight": 0} if each["role"] == "assistant" else each for each in asked]
    if said and fields.words("thoughts") not in _words(said):
        said = [said[0] | {THOUGHTS[0]: fields.text("thoughts")}, *said[1:]]
    return messages_in(asked + said)


def _question_and_answer(fields: Fields) -> tuple[str | None, str | None]:
    """Their meanings. Of a text and what it was made from, that is the text."""
    fields.require_within("instruction", "prompt")
    fields.require_within("output", "completion")
    question, answer = (next(filter(fields.has, each), None) for each in (QUESTIONS, ANSWERS))
    if question != "prompt" or answer != "output" or not fields.has("instruction"):
        return question, answer
    if fields.words("prompt") != fields.words("instruction") and fields.words("output") not in fields.words("prompt"):
        raise fields.differing("prompt", "instruction")
    return "instruction", answer  # the prompt is the whole record, as some trainer saw it


def conversation_in(fields: Fields) -> list[Message] | dict[str, str]:
    """Messages, or a prompt and its completion."""
    held = fields.peek("messages")
    if isinstance(held, dict) and held.keys() == {"prompt", "completion"}:
        return {key: str(value) for key, value in fields.take("messages").items()}  # it is in that form already
    if fields.words("label").lower() == "false" and "false" not in (fields.words(each).lower() for each in ANSWERS):
        raise ShapeError(
            "its label marks an answer to avoid, which use_sft would teach; keep_where can leave those out"
        )
    if fields.has("messages"):
        messages, answer = _question(fields, "messages"), next(filter(fields.has, ANSWERS), None)
        if answer and messages[-1]["role"] != "assistant":
            return _answered(fields, "messages", answer)
        if answer and fields.has(*QUESTIONS[:-1]) and fields.words(answer) not in _words(messages):
            raise fields.differing("messages", answer)
        return messages
    question, answer = _question_and_answer(fields)
    if (
        answer == "completion"
        and question in ("prompt", None)
        and "prompt" in fields.present
        and _is_ready_text(fields, answer)
    ):
        return {"prompt": fields.text("prompt"), "completion": fields.text(answer)}
    if question and answer:
        return _answered(fields, question, answer)
    if fields.present & {*ANSWERS} and fields.present & {*QUESTIONS}:
        raise MalformedError(f"its {'answer' if question else 'question'} is empty")
    if "messages" in fields.present:
        raise MalformedError("it has no messages")
    if fields.present - {"label"} == {TEXT}:
        return {"prompt": "", "completion": fields.text(TEXT)}
    raise ShapeError("the record has neither messages, nor a question or prompt with its answer")


def read_conversation(values: Mapping[str, bytes | None], meanings: Meanings, tools_apart: bool = False) -> Record:
    fields = Fields(values, meanings)
    held = conversation_in(fields)
    if isinstance(held, dict):
        return Record([as_document(held)], fields.shape("completions") if held["prompt"] else TEXT, has_messages=False)
    messages, beside = _with_system(fields, held), for_the_template(fields)
    apart = [as_document(beside.pop("tools", []))] if tools_apart else []
    return Record([_document(messages, beside), *apart], fields.shape("conversations"), has_messages=True)


def _prompt_of_a_pair(fields: Fields, sides: list[list[Message]]) -> list[Message]:
    if all(side[0]["role"] != "assistant" for side in sides):  # they hold it, and a string beside them is a label
        return _question(fields, "prompt") if isinstance(fields.peek("prompt"), list) else []
    if fields.has("messages"):
        messages = _question(fields, "messages")
        return messages[:-1] if any(messages[-1:] == side for side in sides) else messages
    fields.require_within("instruction", "prompt")
    question = next(filter(fields.has, QUESTIONS), None)
    return _question(fields, question) if question else []


def whole_sides(fields: Fields) -> list[list[Message]] | None:
    """Each side of a pair as a whole conversation. None if they are strings that need no template."""
    if not fields.present >= {"chosen", "rejected"}:
        raise ShapeError("the record has no chosen and rejected answer")
    given = [fields.take("chosen"), fields.take("rejected")]
    question = "messages" if fields.has("messages") else next(filter(fields.has, QUESTIONS), "prompt")
    if question == "prompt" and _is_ready_text(fields, "chosen", "rejected"):
        fields.require_within("instruction", "prompt")
        return None
    are_strings = all(isinstance(each or "", str) for each in given)
    sides = [_as_messages(each or ("" if are_strings else []), "assistant") for each in given]
    prompt = _prompt_of_a_pair(fields, sides)
    return [_with_system(fields, [*asked, *said]) for asked, said in (_beyond(prompt, side) for side in sides)]


def _as_it_is(value: Any) -> bytes:
    if isinstance(value or "", str):
        return str(value or "").encode(errors="surrogateescape")
    return as_document(_as_messages(value, "assistant"))


def read_pair(values: Mapping[str, bytes | None], meanings: Meanings, with_prompt: bool) -> Record:
    """Where a pair's own columns hold all of it, they stay as they are, since stored runs know it by their hash."""
    fields = Fields(values, meanings)
    sides, beside = whole_sides(fields), for_the_template(fields)
    if with_prompt and "instruction" in meanings.values() and not fields.has(*QUESTIONS):
        starts = [side[0] for side in sides] if sides else [fields.words(side)[:1] for side in PAIR[1:]]
        if starts[0] != starts[1]:
            raise ShapeError("the record has no prompt, and its two sides do not start with one")
    columns = PAIR if with_prompt or not sides else PAIR[1:]
    documents = [_as_it_is(fields.take(part)) for part in columns]
    is_all_there = {meanings.get(name) for name in fields.used} <= {*columns} and any(map(is_structure, documents))
    if sides and not is_all_there:
        documents = [b"", _document(sides[0], beside), as_document(sides[1])][-len(columns) :]
    if not sides and not with_prompt:
        documents = [documents[0] + each for each in documents[1:]]
    return Record(documents, fields.shape("pairs of conversations" if sides else "pairs of strings"), bool(sides))


# From those documents to what a template takes.


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's files hold the arguments as a string of JSON, which a template would encode again."""
    function = given.get("function", given)
    arguments: Any = next((function[key] for key in _ARGUMENTS if key in function), {})
    if isinstance(arguments, str):
        arguments = parsed(arguments.strip() or "{}", "a tool call's arguments are not JSON")
    function = {key: value for key, value in function.items() if key not in _ARGUMENTS[1:]} | {"arguments": arguments}
    return given | {"function": function} if "function" in given else function


def _for_any_template(message: Message) -> Message:
    """Templates differ in the key under which they look for thoughts."""
    if message.get("train_detail"):
        raise MalformedError(f"a message {PARTLY_TAUGHT}")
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
        answers = (at for at in range(first_target, len(messages)) if messages[at]["role"] == "assistant")
        taught = frozenset(at for at in answers if not is_left_untaught(messages[at]))
        return cls([*map(_for_any_template, messages)], taught, **beside)


class Completion(NamedTuple):
    prompt: str
    completion: str


def example_in(documents: Sequence[bytes]) -> Conversation | Completion:
    fields = Fields(dict(zip(("messages", "tools"), documents, strict=False)), MEANINGS)
    held = conversation_in(fields)
    return Completion(**held) if isinstance(held, dict) else Conversation.of(held, **for_the_template(fields))


def sides_in(documents: Sequence[bytes]) -> list[Conversation]:
    """Of a pair of conversations. The turns that both sides start with are its prompt, and no targets."""
    fields = Fields(dict(zip(PAIR[-len(documents) :], documents, strict=True)), MEANINGS)
    chosen, rejected = sides = whole_sides(fields) or [[], []]
    shortest = min(len(chosen), len(rejected))
    shared = next((at for at in range(shortest) if chosen[at] != rejected[at]), max(shortest - 1, 0))
    return [Conversation.of(side, shared, **for_the_template(fields)) for side in sides]
