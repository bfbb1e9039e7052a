import json
import random

import numpy as np
import pytest

from headrace.curation.gate_copies import GateIndex, are_gate_copies
from tests.support import pages

GATE = [pages.prose(f"gate {at}", 2 + at % 10) for at in range(50)]
LICENCE = pages.prose("licence", 8)


def found(texts, gate=GATE):
    kinships = GateIndex([each.encode() for each in gate]).kinships([each.encode() for each in texts])
    return are_gate_copies(kinships, np.array([*map(hash, texts)])).tolist()


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda text: f"{text}\n",
        lambda text: "\ufeff" + text.upper().replace(" ", "\u00a0 ").replace("\n", "\r\n"),
        lambda text: json.dumps({"id": 7, "text": text}),
        lambda text: "".join(f"<p class=a>{line}</p>" for line in text.splitlines()),
        lambda text: f"{pages.prose(text, 200)}\n> {text}\n{pages.prose(text[1:], 200)}",
        lambda text: pages.with_changed_words(text, len(text.split()) // 24, random.Random(0)),
        lambda text: " ".join(text.split()[: max(len(text.split()) // 4, 20)]),
    ],
)
def test_a_copy_is_found_however_it_is_wrapped_and_nothing_else_is(wrapped):
    others = [wrapped(pages.prose(f"other {at}")) for at in range(50)]
    assert found([*map(wrapped, GATE), *others]) == [True] * 50 + [False] * 50


def test_many_gate_documents_in_one_and_a_very_long_wrapper():
    assert found(["\n".join(GATE), f"{pages.prose(0, 20_000)} {GATE[3]}", pages.prose(0, 20_000)]) == [
        True,
        True,
        False,
    ]


def test_short_documents_are_found_alone_and_not_as_a_phrase_of_a_page():
    gate = ["Thank you!", "Click here to read the rest of this story and more", "?!"]
    texts = [
        "thank you\n",
        f"Home: {gate[1]}",
        "?!",
        *(f"{pages.prose(0)} {each}" for each in gate),
        "",
        "Thank you all",
    ]
    assert found(texts, gate) == [True] * 3 + [False] * 5


def test_a_licence_takes_no_files_with_it():
    files = [f"{LICENCE}\n{pages.prose(at, 30)}" for at in range(30)]
    assert not any(found(files, [LICENCE, *GATE]))
    gate = [f"{LICENCE}\n{pages.prose(f'own {at}', 2)}" for at in range(10)]
    assert found([f"{LICENCE}\n{pages.prose('new', 2)}", f"# {gate[0]} end"], gate) == [False, True]


def test_any_number_of_copies_are_still_copies():
    assert all(found([f"Posted by user {at}: {GATE[5]}" for at in range(100)]))
