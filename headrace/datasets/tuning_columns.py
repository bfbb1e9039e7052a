"""What the columns of tuning data mean, by their names."""

import re
from collections.abc import Sequence

Meanings = dict[str, str]  # by column

_COLUMNS = {
    "messages": "messages conversations conversation",
    "prompt": "prompt",
    "completion": "completion",
    "instruction": "instruction question query",
    "input": "input context",
    "thoughts": "reasoning reasoning_content thinking complex_cot",
    "output": "output response answer",
    "history": "history",
    "chosen": "chosen chosen_response preferred_output",
    "rejected": "rejected rejected_response non_preferred_output",
    "label": "label kto_tag",
    "text": "text",
    "system": "system system_prompt",
    "tools": "tools functions",
    "chat_template_kwargs": "chat_template_kwargs",
}
MEANINGS: Meanings = {name: meaning for meaning, names in _COLUMNS.items() for name in names.split()}
PAIR = ("prompt", "chosen", "rejected")
QUESTIONS, ANSWERS = ("prompt", "instruction", "input", "messages"), ("completion", "output")
FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")
BESIDE = ("system", *FOR_THE_TEMPLATE)  # read whichever columns are named


def _of(*wanted: str) -> Meanings:
    return {name: meaning for name, meaning in MEANINGS.items() if meaning in wanted}


def without_side_columns(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if MEANINGS.get(name) not in BESIDE)


def in_pair_order(names: Sequence[str]) -> tuple[str, ...]:
    """A name that says which part it is takes that place, and the others keep their order."""
    if len(names) not in (2, 3):
        return tuple(names)
    parts, places = PAIR[-len(names) :], dict[str, str]()
    for name in names:
        meaning = MEANINGS.get(name.lower(), "")
        words = {"prompt" if meaning in QUESTIONS else meaning} if meaning else {*re.split(r"[\W_]+", name.lower())}
        said = words & {*parts}
        if len(said) == 1 and not words & {"not", "non"}:
            places.setdefault(said.pop(), name)
    others = (name for name in names if name not in places.values())
    return tuple(places.get(part) or next(others, names[-1]) for part in parts)


def meanings_of_a_pair(named: Sequence[str]) -> Meanings:
    """`named` are in their order. A prompt that is not named is known by its name."""
    beside = _of(*BESIDE, "history")
    if len(named) < 3:
        sides = dict(zip(named, PAIR[1:], strict=True)) if named else _of(*PAIR[1:])
        return _of(*QUESTIONS) | beside | sides
    first = MEANINGS.get(named[0].lower(), "")
    places = dict(zip(named, (first if first in QUESTIONS else "prompt", *PAIR[1:]), strict=True))
    return (_of("input") if first == "instruction" else {}) | beside | places


def meanings_of_a_conversation(named: Sequence[str]) -> Meanings:
    """One named column holds messages, whatever it is called. Of several, unknown ones are the question and the
    answer. Raises `ValueError` if the names leave their meaning open."""
    names = without_side_columns(named)
    if not names:
        return {name: meaning for name, meaning in MEANINGS.items() if meaning not in PAIR[1:]}
    if len(names) == 1:
        return _of(*BESIDE) | {names[0]: "messages"}
    known: Meanings = {}
    for name in names:
        meaning = MEANINGS.get(name.lower(), "")
        if meaning in (*QUESTIONS, *ANSWERS, "thoughts", "history"):
            known[name] = "input" if meaning == "instruction" and meaning in known.values() else meaning
    unknown, taken = [name for name in names if name not in known], {*known.values()}
    free = [
        part
        for part, kinds in (("instruction", {*QUESTIONS} - {"input"}), ("output", ANSWERS))
        if taken.isdisjoint(kinds)
    ]
    if "input" in taken and len(free) > len(unknown):  # it is the question itself
        free = [part for part in free if part != "instruction"]
    if len(free) != len(unknown) or len(taken) < len(known) or taken >= {*ANSWERS}:
        raise ValueError(
            f"the columns {list(names)} are not one question and one answer. A third may be called input, context, "
            "reasoning or history"
        )
    meanings = known | dict(zip(unknown, free, strict=True))
    is_alpaca = "instruction" in taken and "input" not in taken
    return _of(*BESIDE, "history", "input" if is_alpaca else "") | meanings
