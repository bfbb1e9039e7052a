"""Tuning data as templates take it, from the documents that its reader has left."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headrace.datasets.tuning_columns import MEANINGS, PAIR
from headrace.datasets.tuning_records import Fields, conversation_in, for_the_template, whole_sides
from headrace.formats.conversations import PARTLY_TAUGHT, THOUGHTS, MalformedError, Message, is_left_untaught, parsed

_ARGUMENTS = ("arguments", "parameters", "args")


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
