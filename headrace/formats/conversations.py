"""Messages as datasets hold them, in one form. As a document, a list or an object is a mark and then its JSON."""

import contextlib
import json
import math
from typing import Any

from headrace.limits import MAX_NESTING

Message = dict[str, Any]
STRUCTURE_MARK = b"\x1e"  # tells a list from a string that only looks like one
MESSAGES = "a list of objects"  # such a column's type, as a person is told it
THOUGHTS = ("reasoning_content", "reasoning", "thinking")  # the keys under which a message holds them
PARTLY_TAUGHT = "marks only a part of itself as a target, and Headrace trains on whole turns"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}


class MalformedError(ValueError):
    """Says what is wrong with a conversation."""


def as_document(structure: Any) -> bytes:
    return STRUCTURE_MARK + json.dumps(structure, ensure_ascii=False, default=str).encode(errors="replace")


def as_field(value: Any) -> bytes:
    """Any value of a column but a string. A number is read as it is written, and NaN is how pandas writes nothing."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return b""
    return as_document(value) if isinstance(value, list | dict) else json.dumps(value, default=str).encode()


def is_structure(document: bytes) -> bool:
    return document.startswith((STRUCTURE_MARK + b"[", STRUCTURE_MARK + b"{"))


def holds_messages(document: bytes) -> bool:
    return document.startswith((STRUCTURE_MARK + b"[", STRUCTURE_MARK + b'{"messages"'))


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, list | dict)]
        if not level:
            return
        level = [inner for each in level for inner in each]
    raise MalformedError(TOO_DEEP)


def parsed(text: str, otherwise: str) -> Any:
    """Many datasets keep a list or an object as a string of JSON. `otherwise` is the error's message."""
    try:
        value = json.loads(text or "null")
    except ValueError:
        raise MalformedError(otherwise) from None
    except RecursionError:
        raise MalformedError(TOO_DEEP) from None
    _require_shallow(value)
    return value


def structure_of(document: bytes) -> Any:
    return parsed(document.removeprefix(STRUCTURE_MARK).decode(errors="replace"), "it is text, and no list of messages")


def is_left_untaught(said: dict[str, Any]) -> bool:
    says_no = any(said.get(key) == 0 for key in ("weight", "loss", "loss_weight", "training", "train"))
    return says_no or bool(said.get("masked"))


def _is_a_part(part: Any, role: str) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("text", part.get("thinking")), str):
        return False
    return role != "tool" or part.keys() <= {"type", "text"}


def _content(content: Any, role: str) -> Message:
    """It may be a list of parts, of which some are thoughts. A tool may answer with any JSON."""
    if isinstance(content, str):
        return {"content": content}
    parts = content if isinstance(content, list) else [content]
    if (parts or role != "tool") and all(_is_a_part(part, role) for part in parts):
        if role == "assistant" and any(map(is_left_untaught, parts)):
            raise MalformedError(PARTLY_TAUGHT)
        thoughts = [part for part in parts if part.get("type") in THOUGHTS or "text" not in part]
        found = {"content": "".join(part["text"] for part in parts if part not in thoughts)}
        if thoughts:
            found[THOUGHTS[0]] = "".join(part.get("text") or part.get("thinking", "") for part in thoughts)
        return found
    if role == "tool" or isinstance(content, int | float):
        return {"content": json.dumps(content, ensure_ascii=False)}
    raise MalformedError("has content that is not text")


def _calls(given: Any) -> list[Any]:
    calls = parsed(given, "has a tool call that is not JSON") if isinstance(given, str) else given
    calls = calls if isinstance(calls, list) else [calls]
    functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
    if not all(isinstance(each, dict) and each.get("name") for each in functions):
        raise MalformedError("has a tool call without a name")
    return calls


def _message(given: Any) -> Message:
    if not isinstance(given, dict):
        raise MalformedError("is not an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None}
    speaker, content = message.pop("from", None), message.pop("value", None)  # ShareGPT's names
    speaker, content = message.get("role", speaker), message.get("content", content)
    if not (role := _ROLES.get(str(speaker).strip().lower())):
        raise MalformedError(
            "has an unknown role, not one like system, user, assistant or tool" if speaker else "has no role"
        )
    if speaker == "function_call":
        thoughts, end, call = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        content, message["function_call"] = thoughts + end, call
    if functions := message.pop("function_call", None):
        message["tool_calls"] = [{"type": "function", "function": call} for call in _calls(functions)]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _calls(calls)
    elif content is None:
        raise MalformedError("has no content")
    # In one order of keys, so that equal conversations are equal documents.
    return dict(sorted((message | {"role": role} | _content("" if content is None else content, role)).items()))


def messages_in(structure: Any) -> list[Message]:
    if not isinstance(structure, list) or not structure:
        raise MalformedError("it is no list of messages" if structure else "it has no messages")
    messages = []
    for number, given in enumerate(structure, 1):
        try:
            messages.append(_message(given))
        except MalformedError as error:
            raise MalformedError(f"message {number} {error}") from None
    return messages


def readable(document: bytes) -> bytes:
    """What is said in a conversation, for whatever samples text. Any other document is returned as it is."""
    if is_structure(document):
        with contextlib.suppress(MalformedError, AttributeError, TypeError, KeyError):  # a text may have the mark too
            held = structure_of(document)
            if isinstance(held, dict) and "messages" not in held:
                return str(held["prompt"] + held["completion"]).encode()
            messages = held["messages"] if isinstance(held, dict) else held
            return "\n".join(each.get("content", "") for each in messages).encode()
    return document


def _said(message: Message) -> str:
    calls = message.get("tool_calls")
    return str(message.get("content", "")) + (json.dumps(calls, ensure_ascii=False, sort_keys=True) if calls else "")


def spoken(document: bytes, only_answers: bool = False) -> bytes:
    """What copies of a conversation are found by. The system message is left out, since most share theirs.
    Any other document is returned as it is."""
    if not is_structure(document):
        return document
    with contextlib.suppress(MalformedError, AttributeError, TypeError, KeyError):  # a text may have the mark too
        held = structure_of(document)
        if isinstance(held, dict) and "messages" not in held:
            return str(held["completion"] if only_answers else f"{held['prompt']}\n{held['completion']}").encode()
        roles = {"assistant"} if only_answers else {*_ROLES.values()} - {"system", "developer"}
        messages = held["messages"] if isinstance(held, dict) else held
        return "\n".join(_said(each) for each in messages if each["role"] in roles).encode()
    return document
