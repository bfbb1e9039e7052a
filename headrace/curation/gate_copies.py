"""Finds the documents that give a gate document away: its copies, however wrapped or edited, and its excerpts.

`GateIndex` judges each text alone. `PieceIndex` finds a gate document that arrives cut into pieces, none of which would
give it away alone.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.curation.eval_index import Prefilter
from headrace.curation.scratch import Ints, Rows
from headrace.datasets.gate import hashes_of, texts_of
from headrace.datasets.manifest import DataKind, Split
from headrace.formats.conversations import spoken
from headrace.formats.interface import Documents
from headrace.schema import fingerprint

RUN_WORDS = 8  # two thirds of these runs survive a change of every twentieth word
MOST_HOLDERS = 4  # a run that more gate documents hold is part of a template
LEAST_HELD, _LEAST_RUNS, _LEAST_SHARE_OF_COPY, _LEAST_SHARE_OF_EXCERPT = 0.5, 6, 1 / 3, 0.8
_MOST_WRAPPERS = 10

# What a text is to the gate. From 0 up, it holds the gate document of that number amid much else.
UNRELATED, COPY = -2, -1

# That the document with this hash holds this word, counted through all the gate's documents.
HELD_WORD = np.dtype([("hash", "<u8"), ("word", "<i8")])

_LEAST_SHARE_OF_A_PIECE = 1 / 3
_MIXER = -0x61C8864680B583EB
_WORDS_OF_A_RUN = np.arange(RUN_WORDS)


class GateSets(NamedTuple):
    splits: tuple[Split, ...]
    also_edited: bool  # as the filter `c4` would leave them
    task_examples: tuple[Split, ...] = ()

    @property
    def digest(self) -> str:
        splits = *self.splits, *self.task_examples
        return fingerprint(sorted(split.content_fingerprint for split in splits), self.also_edited)

    @property
    def of_text(self) -> "GateSets":
        return GateSets(tuple(split for split in self.splits if split.is_plain_text), self.also_edited)

    def texts(self) -> list[bytes]:
        texts = [text for split in (*self.splits, *self.task_examples) for text in texts_of(split)]
        if self.also_edited:
            from headrace.curation.quality.measuring import as_c4_leaves_them

            texts += filter(None, as_c4_leaves_them(texts))
        return [*dict.fromkeys(texts)]


def _pieces(texts: list[bytes]) -> Iterator[tuple[int, Ints]]:
    """Each text's number and runs. A very long text comes in several pieces."""
    from headrace.curation.shingles import runs_of

    for runs, ends, _, owners in runs_of(texts, RUN_WORDS, numbers_alike=False):
        yield from zip(owners.tolist(), np.split(runs, ends[1:-1]), strict=True)


class GateIndex:
    def __init__(self, texts: list[bytes]) -> None:
        self._exact = set(texts)
        documents = {int(runs.sum()): np.unique(runs) for _, runs in _pieces(texts) if len(runs)}
        self._wholes = set(documents)
        self._sizes = np.array([*map(len, documents.values())], np.int64)
        runs = np.concatenate([np.empty(0, np.int64), *documents.values()])
        order = np.argsort(runs)
        runs, holders = runs[order], np.repeat(np.arange(len(documents)), self._sizes)[order]
        counts = np.unique(runs, return_counts=True)[1]
        is_rare = np.repeat(counts <= MOST_HOLDERS, counts)
        self._runs, self._holders = runs[is_rare], holders[is_rare]
        self._rare_counts = np.bincount(self._holders, minlength=len(documents))
        self._prefilter = Prefilter(self._runs, slots_a_hash=16)

    def _kinship(self, runs: Ints) -> int:
        if len(runs) and int(runs.sum()) in self._wholes:
            return COPY
        likely = np.unique(runs[self._prefilter.may_match(runs)])
        starts, stops = (np.searchsorted(self._runs, likely, side) for side in ("left", "right"))
        shared = np.count_nonzero(stops > starts)
        if not shared:
            return UNRELATED
        if shared >= max(_LEAST_SHARE_OF_EXCERPT * len(runs), 2 * _LEAST_RUNS):
            return COPY
        places = np.concatenate([(starts + step)[starts + step < stops] for step in range(MOST_HOLDERS)])
        holders, held = np.unique(self._holders[places], return_counts=True)
        is_held = held >= LEAST_HELD * self._rare_counts[holders]
        is_much = self._sizes[holders] + RUN_WORDS >= _LEAST_SHARE_OF_COPY * (len(runs) + RUN_WORDS)
        is_telling = held >= _LEAST_RUNS
        if np.any(is_held & is_much & (is_telling | (held == self._sizes[holders]))):
            return COPY
        wrapped = is_held & is_telling
        return int(holders[np.argmax(held * wrapped)]) if wrapped.any() else UNRELATED

    def kinships(self, texts: list[bytes]) -> NDArray[np.int32]:
        found = np.array([COPY if text in self._exact else UNRELATED for text in texts], np.int32)
        for number, runs in _pieces(texts):
            if found[number] == UNRELATED:
                found[number] = self._kinship(runs)
        return found


def are_gate_copies(kinships: NDArray[np.int32], hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """A gate document that many different texts hold amid much else is a licence or the like, and no secret."""
    wrapped = np.flatnonzero(kinships >= 0)
    distinct = wrapped[np.unique(hashes[wrapped], return_index=True)[1]]
    documents, wrappers = np.unique(kinships[distinct], return_counts=True)
    return np.equal(kinships, COPY) | np.isin(kinships, documents[wrappers <= _MOST_WRAPPERS])


@functools.lru_cache(1)
def index_of(sets: GateSets) -> GateIndex:
    return GateIndex(sets.texts())


def _words_of(texts: list[bytes]) -> Iterator[tuple[Ints, Ints]]:
    """The run that starts at each word, and each word's text. Runs cross texts, as a piece may be very short."""
    from headrace.curation.shingles import runs_of

    for words, ends, _, owners in runs_of(texts, 1, numbers_alike=False):
        runs = np.zeros(max(len(words) - RUN_WORDS + 1, 0), np.int64)
        for at in range(RUN_WORDS):
            runs = runs * _MIXER + words[at : at + len(runs)]
        yield runs ^ runs >> 32, np.repeat(owners, np.diff(ends))


class PieceIndex:
    def __init__(self, texts: list[bytes]) -> None:
        parts = [np.empty((0, 3), np.int64)]
        owners = [np.empty(0, np.int64)]
        first = 0
        for runs, own in _words_of(texts):
            starts = np.flatnonzero(own[: len(runs)] == own[RUN_WORDS - 1 :])
            parts.append(np.stack([runs[starts], own[starts], first + starts], axis=1))
            owners.append(own)
            first += len(own)
        runs, holders, starts = np.concatenate(parts).T
        order = np.lexsort((holders, runs))
        runs, holders, starts = runs[order], holders[order], starts[order]
        is_first = np.ones(len(runs), bool)  # in its document
        is_first[1:] = (runs[1:] != runs[:-1]) | (holders[1:] != holders[:-1])
        counts = np.unique(runs[is_first], return_counts=True)[1]
        is_rare = np.repeat(counts <= MOST_HOLDERS, counts)
        self._runs, self._starts = runs[is_first][is_rare], starts[is_first][is_rare]
        self._owners = np.concatenate(owners)
        is_telling = np.zeros(first, bool)
        for at in range(RUN_WORDS):
            is_telling[self._starts + at] = True
        self._sizes = np.bincount(self._owners[is_telling], minlength=len(texts))
        self._prefilter = Prefilter(self._runs, slots_a_hash=16)

    def _matches(self, runs: Ints) -> tuple[Ints, Ints]:
        """The words that lie in a run of the gate's: their places here, and there."""
        likely = np.flatnonzero(self._prefilter.may_match(runs))
        first, stop = (np.searchsorted(self._runs, runs[likely], side) for side in ("left", "right"))
        found, holder = np.nonzero(first[:, None] + np.arange(MOST_HOLDERS) < stop[:, None])
        here, there = likely[found], self._starts[first[found] + holder]
        return (here[:, None] + _WORDS_OF_A_RUN).ravel(), (there[:, None] + _WORDS_OF_A_RUN).ravel()

    def held_words(self, texts: list[bytes], hashes: NDArray[np.uint64]) -> Rows:
        """Of the pieces among the texts: those that are in good part taken from the gate."""
        parts = [np.empty(0, HELD_WORD)]
        for runs, owners in _words_of(texts):
            here, there = self._matches(runs)
            taken = np.bincount(owners[np.unique(here)], minlength=len(texts))
            is_piece = taken >= _LEAST_SHARE_OF_A_PIECE * np.bincount(owners, minlength=len(texts))
            pairs = np.unique((owners[here] << 32 | there)[is_piece[owners[here]]])
            part = np.empty(len(pairs), HELD_WORD)
            part["hash"], part["word"] = hashes[pairs >> 32], pairs & 0xFFFFFFFF
            parts.append(part)
        return np.concatenate(parts)

    def runs_in(self, held: Rows) -> NDArray[np.uint64]:
        """Unlike the words' numbers, they mean the same after the gate has grown."""
        is_held = np.isin(self._starts, held["word"]) & np.isin(self._starts + RUN_WORDS - 1, held["word"])
        runs: NDArray[np.uint64] = np.unique(self._runs[is_held]).view(np.uint64)
        return runs

    def telling_pieces(self, held: Rows, earlier_runs: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """The hashes of the pieces of each gate document of which they hold half, together with earlier pieces."""
        known = np.union1d(held["word"], self._matches(earlier_runs.view(np.int64))[1])
        words = np.bincount(self._owners[known], minlength=len(self._sizes))
        is_given_away = words >= LEAST_HELD * self._sizes
        hashes: NDArray[np.uint64] = np.unique(held["hash"][is_given_away[self._owners[held["word"]]]])
        return hashes


@functools.lru_cache(1)
def piece_index_of(sets: GateSets) -> PieceIndex:
    """Of documents only. Conversations of one task share most of their words, and each would pass for a piece."""
    return PieceIndex(sets.of_text.texts())


@functools.lru_cache(1)
def _exact_hashes(sets: GateSets) -> NDArray[np.uint64]:
    return np.array([hash for split in sets.splits if not split.is_plain_text for hash in hashes_of(split)], np.uint64)


def compare_with_gates(
    sets: GateSets, documents: Documents, hashes: NDArray[np.uint64], kind: DataKind
) -> tuple[NDArray[np.int32], Rows]:
    """What each record is to the gate, and the gate's words that pieces among them hold."""
    kinships, words = np.full(len(documents), UNRELATED, np.int32), np.empty(0, HELD_WORD)
    if (sets.splits or sets.task_examples) and kind in ("text", "conversations"):
        texts = [*map(spoken, documents.columns[0])]
        kinships = index_of(sets).kinships(texts)
        words = piece_index_of(sets).held_words(texts, hashes) if sets.of_text.splits else words
    kinships[np.isin(hashes, _exact_hashes(sets))] = COPY
    return kinships, words
