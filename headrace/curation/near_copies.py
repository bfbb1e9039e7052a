"""Whether a candidate is a near copy of an earlier document that was kept.

Two texts are compared by their shingles themselves, and not by an estimate. A near copy then gets a closer look, for
what shingles miss: vowel signs, accents, operators and numbers.
"""

import math
import re
import sqlite3
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import cachetools
import numpy as np
import numpy.typing as npt

from headrace import storage
from headrace.curation.candidates import Candidate
from headrace.curation.passed import Remainder
from headrace.curation.quality.characters import ACCENT, DIGIT, MARK, SYMBOL, UNSPACED_ALPHABET, decoded, packed
from headrace.curation.scratch import Ints, shard_and_record
from headrace.curation.shingles import SHINGLE_WORDS, runs_of, runs_with_signs
from headrace.formats.conversations import spoken
from headrace.formats.intrinsics import compiled, compiled_without_arrays
from headrace.parallel import map_in_threads

LEAST_SIMILARITY = 0.8
# Two texts that each have a short passage of their own are different ones around the same licence or template.
# A long passage is worth keeping even if the other text is nothing but that licence.
_SHORT_PASSAGE_WORDS, _LONG_PASSAGE_WORDS = 50, 200
_BYTES_COMPARED_IN_FULL = 4 << 20

_WORDS_A_DIFFERENCE = 200  # rarer differences are typing mistakes, or a revision
_MOST_NUMBERS = 1 / 3  # of the words; past that, the numbers are what the text says
_LETTERS_A_WORD = 4  # in Thai and its like, whose shingles count each letter as a word
_COMPARED_BYTES = 1 << 20
# What looks like an operator, and is only punctuation or Markdown.
_PUNCTUATION = re.compile(
    r"""
    ^[-+*>|=][-+*>|= \t]*                               # bullets, quotations and rulers
    | [-!](?<![-+*/%<>=!&|^~].) [-!]* (?![-\w(=!>])     # dashes and exclamation marks
    | -(?<=\w-)(?=\w)                                   # hyphens
    | \*(?<![^\s]\*)\**(?=\w) | \*(?<=[^\s*]\*)\**(?![\w(*=])   # emphasis
    """,
    re.VERBOSE | re.MULTILINE,
)

# Thousands of pages of one template share bands and are all kept. Comparing each with all would never end.
_KEPT_A_BAND = 8
_CACHED_BYTES, _PREFETCHED_BYTES = 32 << 20, 256 << 10

Place = tuple[int, int, int]  # a document's id, offset and size


class Shingles(NamedTuple):
    in_order: Ints
    distinct: Ints  # sorted
    sampling: int  # of a long text, only those that this divides

    @classmethod
    def of(cls, text: bytes) -> "Shingles":
        sampling = 1 << (len(text) // _BYTES_COMPARED_IN_FULL).bit_length()
        parts = [
            runs if sampling == 1 else runs[runs % sampling == 0] for runs, *_ in runs_of([text], SHINGLE_WORDS, True)
        ]
        in_order = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return cls(in_order, _distinct(np.sort(in_order)), sampling)

    @property
    def nbytes(self) -> int:
        return int(self.in_order.nbytes + self.distinct.nbytes) + 500

    def sampled(self, sampling: int) -> "Shingles":
        if sampling <= self.sampling:
            return self
        in_order, distinct = (each[each % sampling == 0] for each in (self.in_order, self.distinct))
        return Shingles(in_order, distinct, sampling)


@compiled
def _distinct(ordered: Ints) -> Ints:
    count = 0
    for value in ordered:
        if not count or value != ordered[count - 1]:
            ordered[count] = value
            count += 1
    return ordered[:count]


@compiled_without_arrays
def _jaccard(first: Ints, second: Ints) -> float:
    shared = mine = theirs = 0
    while mine < len(first) and theirs < len(second):
        one, other = first[mine], second[theirs]
        shared, mine, theirs = shared + (one == other), mine + (one <= other), theirs + (one >= other)
    return shared / max(len(first) + len(second) - shared, 1)


@compiled
def _longest_own_passage(in_order: Ints, others: Ints) -> int:
    longest = length = 0
    for shingle in in_order:
        at = np.searchsorted(others, shingle)
        length = 0 if at < len(others) and others[at] == shingle else length + 1
        longest = max(longest, length)
    return longest


def _own_words(text: Shingles, other: Shingles) -> int:
    """In a row. In a sample, the few shingles that one changed word makes new must not look like a passage."""
    shingles = _longest_own_passage(text.in_order, other.distinct)
    return shingles if text.sampling == 1 else max(shingles - SHINGLE_WORDS, 0) * text.sampling


def is_near_copy(text: Shingles, original: Shingles) -> bool:
    text, original = text.sampled(original.sampling), original.sampled(text.sampling)
    if _jaccard(text.distinct, original.distinct) < LEAST_SIMILARITY:
        return False
    own = _own_words(text, original)
    if own < _SHORT_PASSAGE_WORDS:
        return True
    return own < _LONG_PASSAGE_WORDS and _own_words(original, text) < _SHORT_PASSAGE_WORDS


def _prepared(text: bytes) -> bytes:
    in_one_form = unicodedata.normalize("NFD", text[:_COMPARED_BYTES].decode(errors="ignore"))
    return _PUNCTUATION.sub(" ", in_one_form).encode() + b" end"  # so that a run follows the last word's


def _characters(text: bytes) -> Ints:
    values, _, table = packed([text])
    return decoded(values, 0, len(values), table)


def _share_of_numbers(text: bytes) -> float:
    words, any_number = (runs_with_signs(each, 1, 0) for each in (text, b"0"))
    return np.count_nonzero(words == any_number[0]) / max(len(words) - 1, 1)  # less the added one


def _differ_in_runs_of_letters(both: tuple[bytes, bytes]) -> bool:
    one, other = (np.unique(runs_with_signs(each, SHINGLE_WORDS * _LETTERS_A_WORD, 0)) for each in both)
    shared = np.count_nonzero(np.isin(one, other))
    return bool(shared < LEAST_SIMILARITY * (len(one) + len(other) - shared))


def _shared_runs(text: bytes, original: bytes, kinds: int) -> npt.NDArray[np.bool_]:
    return np.isin(runs_with_signs(text, SHINGLE_WORDS, kinds), runs_with_signs(original, SHINGLE_WORDS, kinds))


def differ_in_signs(text: bytes, original: bytes, numbers_count: bool = False) -> bool:
    """Whether, in the runs of words that both have, more than a few signs differ."""
    both = _prepared(text), _prepared(original)
    characters = [*map(_characters, both)]
    is_like_thai = 2 * np.count_nonzero(characters[0] & UNSPACED_ALPHABET) > len(characters[0])
    if is_like_thai and _differ_in_runs_of_letters(both):  # many of its vowels are letters
        return True
    # A text with no accents, or no punctuation at all, may be the other one with those stripped.
    kinds = MARK
    if all((each & ACCENT).any() for each in characters):
        kinds |= ACCENT
    if all(re.search(rb"[!-/:-@\[-`{-~]", each) for each in (text, original)):
        kinds |= SYMBOL
    if numbers_count or _share_of_numbers(both[0]) > _MOST_NUMBERS:
        kinds |= DIGIT
    shared = _shared_runs(*both, kinds=0)
    shared = shared[:-1] & shared[1:]  # a symbol after the last shared word belongs to what only one text has
    same = _shared_runs(*both, kinds=kinds)[:-1]
    differences = math.ceil(np.count_nonzero(shared & ~same) / SHINGLE_WORDS)  # a word is part of so many runs
    return bool(differences * _WORDS_A_DIFFERENCE > np.count_nonzero(shared))


def is_same_conversation(conversation: bytes, original: bytes) -> bool:
    """Many ask different things of one long passage, or differ in a number. So only single words may differ."""
    for only_answers in (False, True):
        texts = spoken(conversation, only_answers), spoken(original, only_answers)
        mine, theirs = map(Shingles.of, texts)
        if not is_near_copy(mine, theirs) or differ_in_signs(*texts, numbers_count=True):
            return False
        if max(_own_words(mine, theirs), _own_words(theirs, mine)) > SHINGLE_WORDS:
            return False
    return True


class Verifier:
    """Compares each candidate, in order, with earlier ones that were kept. So no chain of resemblances removes one."""

    def __init__(self, remainders: Sequence[Remainder], folder: str, signs_count: bool) -> None:
        self._shards = [each.passed for each in remainders]
        self._holds_conversations = [each.holds_conversations for each in self._shards]
        self._signs_count = signs_count
        self._has_latency = storage.has_latency(self._shards[0].shard.file.path)
        self._fetched: dict[Place, bytes] = {}
        self._text = cachetools.cached(cachetools.LRUCache(_CACHED_BYTES // 4, len))(self._read)
        cache: Any = cachetools.LRUCache(_CACHED_BYTES, lambda shingles: shingles.nbytes)
        self._shingles = cachetools.cached(cache)(lambda place: Shingles.of(self._text(place)))
        # Single rows are looked up and added in turn, which suits SQLite and not DuckDB.
        self._store = sqlite3.connect(f"{folder}/kept.sqlite")
        self._store.executescript("""
            PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -16000;
            CREATE TABLE kept (key INT, id INT, start INT, size INT, PRIMARY KEY (key, id)) WITHOUT ROWID;
            CREATE TABLE removed (id INTEGER PRIMARY KEY, kept INT);
        """)

    def close(self) -> None:
        self._store.close()

    def _read(self, place: Place) -> Any:
        return self._fetched.get(place) or self._shards[shard_and_record(place[0])[0]].document_at(*place[1:])

    def _is_copy(self, place: Place, original: Place) -> bool:
        are_conversations = [self._holds_conversations[shard_and_record(each[0])[0]] for each in (place, original)]
        if any(are_conversations):
            return all(are_conversations) and is_same_conversation(self._text(place), self._text(original))
        if not is_near_copy(self._shingles(place), self._shingles(original)):
            return False
        return not (self._signs_count and differ_in_signs(self._text(place), self._text(original)))

    def _kept_with(self, keys: list[int]) -> list[tuple[int, int, int, int]]:
        query = f"SELECT key, id, start, size FROM kept WHERE key IN ({','.join('?' * len(keys))})"
        return self._store.execute(query, keys).fetchall()

    def prefetch(self, candidates: Sequence[Candidate]) -> None:
        """In a bucket, a request at a time would take most of the time."""
        if self._has_latency:
            places = {each[:3] for each in candidates if each.keys}
            places |= {min(row[1:] for row in rows) for each in candidates if (rows := self._kept_with(each.keys))}
            small = [place for place in places if place[2] <= _PREFETCHED_BYTES]
            self._fetched = dict(zip(small, map_in_threads(self._read, small), strict=True))

    def original_of(self, candidate: Candidate, is_known_kept: bool) -> int | None:
        """The earliest kept document that it is a near copy of. Without one, it is kept."""
        rows = self._kept_with(candidate.keys)
        if rows and not is_known_kept:
            for place in sorted({row[1:] for row in rows}):
                if self._is_copy(candidate[:3], place):
                    self._store.execute("INSERT INTO removed VALUES (?, ?)", (candidate.id, place[0]))
                    return place[0]
        taken = [row[0] for row in rows]
        free = [(key, *candidate[:3]) for key in candidate.keys if taken.count(key) < _KEPT_A_BAND]
        self._store.executemany("INSERT OR IGNORE INTO kept VALUES (?, ?, ?, ?)", free)
        return None

    def removed_for(self, document: int) -> int | None:
        """The document that this earlier one was removed for."""
        row = self._store.execute("SELECT kept FROM removed WHERE id = ?", (document,)).fetchone()
        return row[0] if row else None
