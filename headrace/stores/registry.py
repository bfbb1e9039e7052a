"""The model registry: every candidate of one model, its lineage, and which one is promoted."""

import datetime
from collections.abc import Callable
from typing import Any, Literal

import pydantic

from headrace import storage
from headrace.datasets.gate import Gate
from headrace.errors import SettingsError
from headrace.schema import Frozen, Stored
from headrace.stores.run_folder import RunFolder

Decision = Literal["promoted", "rejected", "undecided", "rolled_back"]


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


class Lineage(Frozen):
    data: str
    data_fingerprint: str
    tokenizer_fingerprint: str | None
    code_version: str
    parent: str
    """The model that training started from."""
    settings: dict[str, Any]


class Candidate(Frozen):
    run_name: str
    step: int
    lineage: Lineage
    decision: Decision = "undecided"
    reason: str = ""
    decided_at: str = pydantic.Field(default_factory=now)
    gate: Gate | None = None
    gate_bits_per_byte: float | None = None
    work: tuple[str, ...] = ()
    """Hashes of its data and settings, by which retraining knows that they need no run."""
    data_profile: dict[str, float] = {}

    @property
    def id(self) -> str:
        """Its checkpoint, from `base_output_directory`."""
        return f"{self.run_name}/checkpoints/{self.step}"


class Records(Stored):
    candidates: tuple[Candidate, ...] = ()
    promotions: tuple[str, ...] = ()
    """The promoted candidates' ids. The last one is the champion."""
    gate: Gate | None = None

    def find(self, id: str) -> Candidate | None:
        return next((each for each in self.candidates if each.id == id), None)

    @property
    def champion(self) -> Candidate | None:
        return self.find(self.promotions[-1]) if self.promotions else None

    @property
    def best_score(self) -> float | None:
        """Of all promoted models, not the champion's: tolerances must not add up over many promotions."""
        promoted = (each for each in self.candidates if each.decision == "promoted" and each.gate == self.gate)
        return min((each.gate_bits_per_byte for each in promoted if each.gate_bits_per_byte is not None), default=None)

    def judge(self, candidate: Candidate, tolerance: float) -> tuple[Decision, str]:
        score, best = candidate.gate_bits_per_byte, self.best_score
        if score is None:
            return "undecided", "there is no held-out text to score it on"
        if self.gate and candidate.gate != self.gate:
            return "undecided", "another gate set was pinned while it trained"
        if best is None and self.champion:
            return "undecided", f"the champion {self.champion.run_name} has no score to compare with"
        if best is None:
            return "promoted", f"it is the first, with {score:.4f} bits per byte"
        passes = score <= best * (1 + tolerance)
        comparison = f"{score:.4f} bits per byte against the best promoted {best:.4f}, {score / best - 1:+.2%}"
        return "promoted" if passes else "rejected", f"{comparison}, with {tolerance:.2%} tolerated"

    def including(self, candidate: Candidate) -> "Records":
        known = tuple(candidate if each.id == candidate.id else each for each in self.candidates)
        promotions = tuple(id for id in self.promotions if id != candidate.id)
        records = self.replace(candidates=known if candidate in known else (*known, candidate), promotions=promotions)
        if candidate.decision != "promoted":
            return records
        return records.replace(promotions=(*promotions, candidate.id), gate=self.gate or candidate.gate)


class Registry:
    """One file for each model, beside the runs that it names. Every change is one atomic step."""

    def __init__(self, base_output_directory: str, model_name: str) -> None:
        self._runs, self.model_name = base_output_directory, model_name
        self.folder = f"{base_output_directory}/.registry/{model_name}"
        self._path = f"{self.folder}/registry.json"

    def read(self) -> Records:
        return Records.load_if_present(self._path) or Records()

    def checkpoint(self, candidate: Candidate) -> str:
        return f"{self._runs}/{candidate.id}"

    def _change(self, decide: Callable[[Records], Candidate]) -> tuple[Candidate, Records]:
        outcomes = []

        def changed(content: bytes | None) -> bytes:
            records = Records() if content is None else Records.parse(content, self._path)
            candidate = decide(records)
            if candidate.decision == "promoted":
                RunFolder(f"{self._runs}/{candidate.run_name}").pin(candidate.step)
            records = records if records.find(candidate.id) == candidate else records.including(candidate)
            outcomes.append((candidate, records))
            return records.model_dump_json(indent=1).encode()

        storage.update(self._path, changed)
        return outcomes[-1]

    def submit(self, candidate: Candidate, tolerance: float) -> tuple[Candidate, Records]:
        """Judges a candidate against the registry as it is at that instant. Submitting it again changes nothing."""

        def decide(records: Records) -> Candidate:
            decision, reason = records.judge(candidate, tolerance)
            return records.find(candidate.id) or candidate.replace(decision=decision, reason=reason)

        return self._change(decide)

    def promote(self, candidate: Candidate) -> tuple[Candidate, Records]:
        """Whatever its score. One that is already known keeps its score and lineage."""

        def decide(records: Records) -> Candidate:
            known = records.find(candidate.id) or candidate
            return known.replace(decision="promoted", reason="promoted by hand", decided_at=now())

        return self._change(decide)

    def roll_back(self) -> tuple[Candidate, Records]:
        """Withdraws the champion, and its score, in favour of the one before."""
        seen = self.read()
        if not seen.champion or len(seen.promotions) < 2:
            raise SettingsError(f"The model {self.model_name} has no earlier champion to roll back to.")
        # Named beforehand, so that a write which is repeated does not go back twice.
        withdrawn = seen.champion.replace(decision="rolled_back", reason="rolled back by hand", decided_at=now())
        return self._change(lambda records: withdrawn)
