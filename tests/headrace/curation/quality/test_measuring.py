import collections
import random

import numpy as np
import pytest

from headrace.curation.options import QUALITY_FILTERS
from headrace.curation.quality import characters, measuring, rules
from tests.support import pages

PIECES = [*"a B 1 . ... ' n't [1] [edit] - { é 日 😀 \u2028 \u0301".encode().split(), b" ", b" ", b"\n"]
PIECES += [b"\r\n", b"\0", b"\xff", b"\xe6\x97", b"\xed\xb2\x80", b"\xc0\x80", b"\xf4\x90\x80\x80", b"\xf8\x88\x80\x80"]


def scraps(count):
    rng = random.Random(0)
    return [b"".join(rng.choices(PIECES, k=rng.randrange(40))) for _ in range(count)]


def test_any_bytes_are_decoded_as_python_decodes_them_and_encoded_back():
    values, bounds, table = characters.packed(texts := scraps(500))
    for at, text in enumerate(texts):
        decoded, out = characters.decoded(values, bounds[at], bounds[at + 1], table), np.empty(len(text), np.uint8)
        assert "".join(map(chr, decoded & characters.CODE)) == text.decode(errors="surrogateescape")
        assert out[: characters.encode(decoded, out, 0)].tobytes() == text


def test_a_measure_is_finite_and_does_not_depend_on_the_batch():
    together = measuring.measure(texts := scraps(2000), QUALITY_FILTERS)
    alone = [measuring.measure([text], QUALITY_FILTERS) for text in texts]
    assert np.isfinite(together.values).all() and (together.values == [each.values[0] for each in alone]).all()
    assert together.texts == [each.texts[0] for each in alone]


def repeated_characters(words, n):
    seen, at, total = set(), 0, 0
    while at + n <= len(words):
        gram = tuple(words[at : at + n])
        at, total = (at + n, total + len("".join(gram))) if gram in seen else (at + 1, total)
        seen.add(gram)
    return total


def test_repeated_n_grams_are_those_that_plain_counting_finds():
    rng = random.Random(0)
    for _ in range(300):
        words = rng.choices(["a", "bb", "ccc", "dddd"][: rng.randint(1, 4)], k=rng.randrange(1, 120))
        (measured,) = measuring.measure([(text := " ".join(words)).encode()], ["gopher_repetition"]).values
        for n in range(2, 11):
            grams = collections.Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
            top = sum(len(gram) * count for gram, count in grams.most_common(1))
            assert measured[rules.GRAMS + n] == pytest.approx(
                (top if n < 5 else repeated_characters(words, n)) / len(text)
            )


def test_a_page_that_was_saved_on_windows_is_judged_like_any_other(tmp_path):
    texts = [pages.prose(0), pages.prose(1).replace("\n", "\r\n") + "\r\n"]
    assert not pages.curated(tmp_path, {"a": texts}, quality_filters=["gopher_quality", "fineweb"]).removed


@pytest.mark.parametrize("mark", "-.[(a1'")
def test_a_megabyte_of_one_character_is_one_pass(mark):
    """Looking along the run from each character would not end within the tests' timeout."""
    assert measuring.measure([f"x{mark * (1 << 20)}".encode()] * 3, QUALITY_FILTERS).values[0, rules.WORDS] == 1


def test_a_very_long_document_is_judged_by_its_start_and_left_whole():
    text = f"Home\n{pages.prose(0, 20_000)}\nlorem ipsum dolor".encode()
    measured = measuring.measure([text], ["c4"])
    assert measured.texts == [text] and not measured.values[0, rules.LOREM_IPSUM_LINES]
