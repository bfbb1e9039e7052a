"""Checks what a template writes against what a conversation holds.

Each part of the conversation gets a numbered tag, and the template writes the tagged copy. A part whose tag is not in
that text is lost. It is then given to the template in another way, or the conversation is refused.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from headrace.chat.template import RefusedError, Template
from headrace.datasets.tuning_records import Conversation
from headrace.formats.conversations import THOUGHTS, Message

Kind = Literal["words", "thoughts", "tool call", "definition"]
_TAG = "zq7h{}h7qz"  # of letters and digits, which no template escapes
_FOUND_TAG = re.compile(_TAG.format(r"(\d+)"), re.IGNORECASE)
_MARKUP = re.compile(r"(</?\w+>)")  # templates cut a message at tags such as </think>
_OPENING, _CLOSING = THOUGHT_TAGS = "<think>", "</think>"
_THINKS_TWICE = re.compile(rf"{_CLOSING}\s*{_OPENING}")
_ADVICE = "Give one that writes all of the conversation as chat_template_path"
_FUNCTIONS: dict[str, Kind] = {  # the keys under which a message may hold them
    "tool_calls": "tool call",
    "function_calls": "tool call",
    "tools": "definition",
    "functions": "definition",
}
_OTHER_NAMES = {"developer": "system", "ipython": "tool"}


class Part(NamedTuple):
    message: int  # -1 for a tool's definition
    kind: Kind
    text: str


class _Tagger:
    def __init__(self) -> None:
        self.parts: list[Part] = []

    def _tagged(self, text: Any, at: int, kind: Kind) -> Any:
        if not isinstance(text, str) or not (words := text.rstrip()):
            return text
        self.parts.append(Part(at, kind, words))
        return words + _TAG.format(len(self.parts) - 1) + text[len(words) :]

    def _stretches(self, text: str, at: int, kind: Kind) -> str:
        pieces = enumerate(_MARKUP.split(text))
        return "".join(piece if number % 2 else self._tagged(piece, at, kind) for number, piece in pieces)

    def function(self, given: dict[str, Any], at: int, kind: Kind) -> dict[str, Any]:
        if isinstance(given.get("function"), dict):
            return given | {"function": self.function(given["function"], at, kind)}
        tagged: dict[str, Any] = {
            key: self._tagged(given[key], at, kind) for key in ("name", "description") if key in given
        }
        if isinstance(arguments := given.get("arguments"), dict):
            tagged["arguments"] = {self._tagged(key, at, kind): value for key, value in arguments.items()}
        return given | tagged

    def message(self, at: int, message: Message) -> Message:
        content = message["content"]
        end = content.rfind(_CLOSING) if message["role"] == "assistant" else -1
        thoughts, words = (content[:end], content[end:]) if end >= 0 else ("", content)
        tagged: Message = {"content": self._stretches(thoughts, at, "thoughts") + self._stretches(words, at, "words")}
        if THOUGHTS[0] in message:
            tagged |= dict.fromkeys(THOUGHTS, self._tagged(message[THOUGHTS[0]], at, "thoughts"))
        for key, kind in _FUNCTIONS.items():
            if isinstance(held := message.get(key), list):
                tagged[key] = [self.function(each, at, kind) if isinstance(each, dict) else each for each in held]
            elif held:
                tagged[key] = self._tagged(held, at, kind)
        return message | tagged


def lost_parts(template: Template, conversation: Conversation) -> list[Part]:
    tagger = _Tagger()
    messages = [tagger.message(*each) for each in enumerate(conversation.messages)]
    tools = [tagger.function(each, -1, "definition") for each in template.tools]
    text = Template(template.source, template.variables, tools, template.hidden).render(messages, checks=False)
    written = {int(number) for number in _FOUND_TAG.findall(text)}
    lost = [part for number, part in enumerate(tagger.parts) if number not in written]
    # Some datasets also spell their tools out in the system message.
    system = "".join(each["content"] for each in conversation.messages[:1] if each["role"] == "system")
    return [part for part in lost if part.kind != "definition" or part.text not in system]


def _under_other_roles(conversation: Conversation, lost: list[Part], hidden: str) -> Conversation:
    messages = [*conversation.messages]
    for at in {part.message for part in lost if part.kind == "words"}:
        messages[at] = messages[at] | {"role": _OTHER_NAMES.get(messages[at]["role"], messages[at]["role"])}
    return conversation._replace(messages=messages)


def _system_in_the_question(conversation: Conversation, lost: list[Part], hidden: str) -> Conversation:
    """As Gemma's template does by itself."""
    messages, places = [*conversation.messages], {part.message for part in lost if part.kind == "words"}
    kept = []
    for at, message in enumerate(messages):
        if (
            at in places
            and message["role"] == "system"
            and [each["role"] for each in messages[at + 1 : at + 2]] == ["user"]
        ):
            messages[at + 1] = messages[at + 1] | {"content": f"{message['content']}\n\n{messages[at + 1]['content']}"}
        else:
            kept.append(at)
    taught = frozenset(new for new, at in enumerate(kept) if at in conversation.taught)
    return conversation._replace(messages=[messages[at] for at in kept], taught=taught)


def _thoughts_in_the_answer(conversation: Conversation, lost: list[Part], hidden: str) -> Conversation:
    """Where a model writes them, but so that the template does not know them and cut them out."""
    messages = [*conversation.messages]
    for at in {part.message for part in lost if part.kind == "thoughts"} & conversation.taught:
        content = messages[at]["content"]
        if thoughts := messages[at].get(THOUGHTS[0]):
            content = f"{_OPENING}\n{thoughts.strip()}\n{_CLOSING}\n\n{content.lstrip()}"
        elif _OPENING not in content:  # the generation prompt had it
            content = f"{_OPENING}\n{content}"
        content = re.sub("(</?think)>", lambda tag: f"{tag[1]}{hidden}>", content)
        messages[at] = {key: value for key, value in messages[at].items() if key not in THOUGHTS} | {"content": content}
    return conversation._replace(messages=messages)


_OTHER_WAYS: tuple[Callable[[Conversation, list[Part], str], Conversation], ...] = (
    _under_other_roles,
    _system_in_the_question,
    _thoughts_in_the_answer,
)


def _described(part: Part, conversation: Conversation) -> str:
    if part.kind == "definition":
        return "the definitions of the tools"
    return f"the {part.kind} of a message by the {conversation.messages[part.message]['role']}"


def fully_written(template: Template, conversation: Conversation) -> tuple[Conversation, list[Part]]:
    """The conversation as the template has to get it, and the parts that it still leaves out. Those are of answers
    that are only context, which a server's prompt lacks in the same way."""
    lost = lost_parts(template, conversation)
    given = conversation
    for other_way in _OTHER_WAYS:
        if lost and (changed := other_way(conversation, lost, template.hidden)) != conversation:
            conversation, lost = changed, lost_parts(template, changed)
    if conversation is not given and _THINKS_TWICE.search(template.render(conversation.messages, checks=False)):
        raise RefusedError(f"the chat template empties the thoughts of earlier answers. {_ADVICE}")
    for part in lost:
        is_context = part.message >= 0 and conversation.messages[part.message]["role"] == "assistant"
        if not is_context or part.message in conversation.taught:
            raise RefusedError(f"the chat template leaves out {_described(part, conversation)}. {_ADVICE}")
    return conversation, lost
