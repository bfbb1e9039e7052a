"""The rules of the quality filters, and the kind of rule that a user adds."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.errors import SettingsError

Measures = npt.NDArray[np.float64]  # [document, measure], or one row of that

# What is measured in a document. Each name is its column.
(
    CHARACTERS,
    # Gopher's repetition
    REPEATED_PARAGRAPHS,
    CHARACTERS_IN_REPEATED_PARAGRAPHS,
    REPEATED_LINES,
    CHARACTERS_IN_REPEATED_LINES,
    # Gopher's quality
    WORDS,
    MEAN_WORD_LENGTH,
    HASHES_A_WORD,
    ELLIPSES_A_WORD,
    BULLET_LINES,
    ELLIPSIS_LINES,
    WORDS_WITH_LETTERS,
    STOP_WORDS,
    # C4
    LOREM_IPSUM_LINES,
    CURLY_BRACKET_LINES,
    SENTENCES,
    # FineWeb
    FILLED_LINES,
    PUNCTUATED_LINES,
    SHORT_LINES,
    CHARACTERS_IN_REPEATED_FILLED_LINES,
    NEWLINES_A_WORD,
    # Plus n: the share of characters in the commonest n-gram, or from `FIRST_REPEATED_GRAM` on in all repeated ones.
    GRAMS,
) = range(22)

FIRST_REPEATED_GRAM, LONGEST_GRAM = 5, 10
COUNT = GRAMS + LONGEST_GRAM + 1


@dataclasses.dataclass(frozen=True)
class Rule:
    """Your own way to remove or change a document. `drops` gets its text, and returns True to remove it. `edits` gets
    the text of one that stays, and returns the text to keep.

    A rule is asked again by every call of `curate`, unless it has a `version`. Then its verdicts are cached under
    its name and version, so change the version whenever you change the function.

    >>> headrace.Rule("shouting", str.isupper).drops("BUY NOW")
    True
    """

    name: str
    drops: Callable[[str], object] | None = None
    version: str | int | None = None
    edits: Callable[[str], str] | None = None

    def __post_init__(self) -> None:
        if not self.drops and not self.edits:
            raise SettingsError(f"The rule {self.name} does nothing. Give it `drops`, `edits` or both.")


class Limit(NamedTuple):
    """A rule that drops a document whose measure lies on one side of a threshold."""

    name: str  # after its filter's name and a dot
    measure: int
    side: str  # `under` or `over`
    threshold: float
    unit: str

    def drops(self, measured: Measures) -> npt.NDArray[np.bool_]:
        values = measured[:, self.measure]
        return values < self.threshold if self.side == "under" else values > self.threshold

    @property
    def why(self) -> str:
        return f"{self.side} {self.threshold:,g} {self.unit}"


_COMMONEST = {2: 0.2, 3: 0.18, 4: 0.16}
_REPEATED = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}
_SHARE = "of the characters are in"
_FILTERS = {
    "gopher_repetition": (
        Limit("empty", CHARACTERS, "under", 1, "character"),
        Limit("repeated_paragraphs", REPEATED_PARAGRAPHS, "over", 0.3, "of the paragraphs are repeats"),
        Limit(
            "repeated_paragraph_text", CHARACTERS_IN_REPEATED_PARAGRAPHS, "over", 0.2, f"{_SHARE} repeated paragraphs"
        ),
        Limit("repeated_lines", REPEATED_LINES, "over", 0.3, "of the lines are repeats"),
        Limit("repeated_line_text", CHARACTERS_IN_REPEATED_LINES, "over", 0.2, f"{_SHARE} repeated lines"),
        *(
            Limit(f"top_{n}_gram", GRAMS + n, "over", most, f"{_SHARE} the commonest {n}-gram")
            for n, most in _COMMONEST.items()
        ),
        *(
            Limit(f"repeated_{n}_grams", GRAMS + n, "over", most, f"{_SHARE} repeated {n}-grams")
            for n, most in _REPEATED.items()
        ),
    ),
    "gopher_quality": (
        Limit("too_few_words", WORDS, "under", 50, "words"),
        Limit("too_many_words", WORDS, "over", 100_000, "words"),
        Limit("short_words", MEAN_WORD_LENGTH, "under", 3, "characters a word"),
        Limit("long_words", MEAN_WORD_LENGTH, "over", 10, "characters a word"),
        Limit("hash_signs", HASHES_A_WORD, "over", 0.1, "hash signs a word"),
        Limit("ellipses", ELLIPSES_A_WORD, "over", 0.1, "ellipses a word"),
        Limit("bullet_lines", BULLET_LINES, "over", 0.9, "of the lines start with a bullet"),
        Limit("ellipsis_lines", ELLIPSIS_LINES, "over", 0.3, "of the lines end in an ellipsis"),
        Limit("few_letters", WORDS_WITH_LETTERS, "under", 0.8, "of the words and marks hold a letter"),
        Limit("few_stop_words", STOP_WORDS, "under", 2, "of eight common English words"),
    ),
    "c4": (
        Limit("lorem_ipsum", LOREM_IPSUM_LINES, "over", 0, "lines with 'lorem ipsum'"),
        Limit("curly_bracket", CURLY_BRACKET_LINES, "over", 0, "lines with a curly bracket"),
        Limit("too_few_sentences", SENTENCES, "under", 5, "sentences"),
    ),
    "fineweb": (
        Limit("empty", FILLED_LINES, "under", 1, "line of text"),
        Limit("unpunctuated_lines", PUNCTUATED_LINES, "under", 0.12, "of the lines end a sentence"),
        Limit("short_lines", SHORT_LINES, "over", 0.67, "of the lines have up to 30 characters"),
        Limit("repeated_line_text", CHARACTERS_IN_REPEATED_FILLED_LINES, "over", 0.01, f"{_SHARE} repeated lines"),
        Limit("many_newlines", NEWLINES_A_WORD, "over", 0.3, "newlines a word"),
    ),
}


def limits_of(filters: Collection[str], thresholds: Mapping[str, float | None]) -> tuple[Limit, ...]:
    """In the order in which they are asked. A threshold of None turns its rule off."""
    limits = {f"{name}.{each.name}": each for name, rules in _FILTERS.items() if name in filters for each in rules}
    for name, threshold in thresholds.items():
        if name not in limits:
            nearest = difflib.get_close_matches(name, limits, 1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "Its filter has to be among quality_filters."
            raise SettingsError(f"There is no rule {name!r} to give a threshold. {hint}")
        if threshold is not None and not (isinstance(threshold, int | float) and math.isfinite(threshold)):
            raise SettingsError(f"The threshold of {name} is {threshold!r}. Give a number, or None to turn it off.")
    chosen = {name: thresholds.get(name, each.threshold) for name, each in limits.items()}
    return tuple(
        limits[name]._replace(name=name, threshold=value) for name, value in chosen.items() if value is not None
    )
