"""The model registry: every candidate of one model, its lineage, and which one is promoted."""

import datetime
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from headrace import storage
from headrace.datasets.gate import Gate
from headrace.errors import SettingsError
from headrace.growth import Added
from headrace.schema import Frozen, Stored
from headrace.stores.run_folder import RunFolder

Decision = Literal["promoted", "rejected", "undecided", "rolled_back"]
_DECISION_FIELDS = {"decision", "reason", "decided_at"}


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
    decided_at: str = ""
    gate: Gate | None = None
    gate_bits_per_byte: float | None = None
    start_bits_per_byte: Annotated[float | None, Added(None)] = None
    """On the gate set: of the model that it started from, or else of guessing."""
    scoring: str = ""
    """Scores compare only if this is equal: what was predicted, and through which lossy tokenizer."""
    work: tuple[str, ...] = ()
    """Hashes of its data and settings, by which retraining knows that they need no run."""
    data_profile: dict[str, float] = {}

    @property
    def id(self) -> str:
        """Its checkpoint, from `base_output_directory`."""
        return f"{self.run_name}/checkpoints/{self.step}"

    def decided(self, decision: Decision, reason: str) -> "Candidate":
        return self.replace(decision=decision, reason=reason, decided_at=now())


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

    def standing(self, candidate: Candidate) -> str:
        return "champion" if candidate == self.champion else candidate.decision.replace("_", " ")

    def has_withdrawn_parent(self, candidate: Candidate) -> bool:
        withdrawn = (each for each in self.candidates if each.decision == "rolled_back")
        return any(candidate.lineage.parent.endswith(f"/{each.id}") for each in withdrawn)

    def _comparable(self, candidate: Candidate) -> list[Candidate]:
        promoted = (each for each in self.candidates if each.decision == "promoted" and each.gate_bits_per_byte)
        return [each for each in promoted if (each.gate, each.scoring) == (candidate.gate, candidate.scoring)]

    def decide(self, candidate: Candidate, tolerance: float) -> tuple[Decision, str]:
        score, comparable = candidate.gate_bits_per_byte, self._comparable(candidate)
        if score is None:
            return "undecided", "there is no held-out text to score it on"
        if self.has_withdrawn_parent(candidate):
            return "undecided", "the model that it started from was rolled back"
        if self.gate and candidate.gate != self.gate:
            return "undecided", "another gate set was pinned while it trained"
        if not self.champion and score > (start := candidate.start_bits_per_byte or math.inf):
            rival = "the model that it started from" if candidate.lineage.parent else "guessing"
            return "rejected", f"{score:.4f} bits per byte is worse than the {start:.4f} of {rival}"
        if not self.champion:
            return "promoted", f"it is the first, with {score:.4f} bits per byte"
        if self.champion not in comparable:
            return "undecided", (
                f"the champion {self.champion.run_name} has no score that compares; "
                "promote this one by hand, and later ones are judged again"
            )
        # The best of all promoted models, not the champion's: tolerances must not add up over many promotions.
        best = min(each.gate_bits_per_byte or 0 for each in comparable)
        passes = score <= best * (1 + tolerance)
        comparison = f"{score:.4f} bits per byte against the best promoted {best:.4f}, {score / best - 1:+.2%}"
        return "promoted" if passes else "rejected", f"{comparison}, with {tolerance:.2%} tolerated"

    def with_entry(self, candidate: Candidate) -> "Records":
        """Adds or replaces it. A newly promoted one becomes the champion, and the first pins its gate set."""
        known = tuple(candidate if each.id == candidate.id else each for each in self.candidates)
        records = self.replace(candidates=known if candidate in known else (*known, candidate))
        if candidate.decision != "promoted":
            return records.replace(promotions=tuple(id for id in self.promotions if id != candidate.id))
        promotions = tuple(dict.fromkeys((*self.promotions, candidate.id)))
        return records.replace(promotions=promotions, gate=self.gate or candidate.gate)

    def back_at(self, id: str) -> "Records":
        """Withdraws all later promotions, and their scores with them."""
        records = self
        for later in filter(None, map(self.find, self.promotions[self.promotions.index(id) + 1 :])):
            records = records.with_entry(later.decided("rolled_back", "rolled back by hand"))
        return records


class Registry:
    """One file for each model, beside the runs that it names. Every change is one atomic step, and safe to repeat."""

    def __init__(self, base_output_directory: str, model_name: str) -> None:
        self._runs, self.model_name = base_output_directory, model_name
        self.folder = f"{base_output_directory}/.registry/{model_name}"
        self._path = f"{self.folder}/registry.json"

    def read(self) -> Records:
        return Records.load_if_present(self._path) or Records()

    def run_folder(self, candidate: Candidate) -> RunFolder:
        return RunFolder(f"{self._runs}/{candidate.run_name}")

    def checkpoint(self, candidate: Candidate) -> str:
        if candidate.step not in self.run_folder(candidate).checkpoint_steps():
            raise SettingsError(
                f"{self._runs}/{candidate.id}, a promoted checkpoint of the model {self.model_name}, is gone. "
                "Restore it, choose another with `headrace promote`, or retrain with from_scratch=true."
            )
        return f"{self._runs}/{candidate.id}"

    def champion_checkpoint(self) -> str:
        if not (champion := self.read().champion):
            raise SettingsError(f"The model {self.model_name} has no champion yet. Name the model that you mean.")
        return self.checkpoint(champion)

    def _change(self, change: Callable[[Records], Records]) -> Records:
        results = []

        def changed(content: bytes | None) -> bytes:
            before = Records() if content is None else Records.parse(content, self._path)
            results.append(records := change(before))
            if records.champion and records.champion.id not in before.promotions:
                self.run_folder(records.champion).pin(records.champion.step)
            return records.model_dump_json(indent=1).encode()

        storage.update(self._path, changed)
        return results[-1]

    def submit(self, candidate: Candidate, tolerance: float) -> Records:
        """Judges a candidate against the registry as it is at that instant. A decision that was made stands."""

        def decided(records: Records) -> Records:
            if known := records.find(candidate.id):
                return records.with_entry(candidate.replace(**known.model_dump(include=_DECISION_FIELDS)))
            return records.with_entry(candidate.decided(*records.decide(candidate, tolerance)))

        return self._change(decided)

    def promote(self, candidate: Candidate) -> Records:
        """Whatever its score. Promoting an earlier champion rolls the later ones back."""

        def promoted(records: Records) -> Records:
            if candidate.id in records.promotions:
                return records.back_at(candidate.id)
            return records.with_entry((records.find(candidate.id) or candidate).decided("promoted", "promoted by hand"))

        return self._change(promoted)

    def roll_back(self) -> Records:
        records = self.read()
        if len(records.promotions) < 2 or not (previous := records.find(records.promotions[-2])):
            raise SettingsError(f"The model {self.model_name} has no earlier champion to roll back to.")
        self.checkpoint(previous)
        return self.promote(previous)
