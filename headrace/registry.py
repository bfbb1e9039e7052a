"""The model registry: every candidate of one model, its lineage, which one is promoted, its gate sets and its
quarantine. All are in one file, so that a rejection and its quarantine are one step."""

import datetime
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from headrace import storage
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import EVAL, Split
from headrace.errors import SettingsError
from headrace.run_folder import RunFolder
from headrace.schema import Added, Frozen, Stored

Decision = Literal["promoted", "rejected", "undecided", "rolled_back", "withdrawn"]
RetrainOn = Literal["new", "all"]
Cause = Literal["damaged", "junk", "rejected", "by_hand"]

BY_HAND = "promoted by hand"
CHAMPION = "@champion"
_DECISION_FIELDS = {"decision", "reason", "decided_at", "trained_at", "blamed_shards"}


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


class Effort(Frozen):
    """What a night trained on, and what that cost."""

    trained_on: RetrainOn
    new_documents: int
    """Those that its steps reached."""
    replayed_documents: int
    tokens: int
    seconds: float
    """For which its jobs held their machines."""
    chip_hours: float


class TaskScore(Frozen):
    """One metric of a task, or of the gate set `chat`."""

    task: str
    metric: str
    key: str
    """Scores compare only if this is equal."""
    value: float
    higher_is_better: bool

    @property
    def label(self) -> str:
        return f"{self.task} ({self.metric})"


class Candidate(Frozen):
    """What the registry knows of one trained model."""

    run_name: str
    step: int
    lineage: Lineage
    decision: Decision = "undecided"
    reason: str = ""
    decided_at: str = ""
    gate: Gate | None = None
    """The first of its gate sets, to which the next two belong."""
    gate_bits_per_byte: float | None = None
    start_bits_per_byte: Annotated[float | None, Added(None)] = None
    """Of the model that it started from, or else of guessing."""
    scoring: str = ""
    """Scores compare only if this is equal: what was predicted, and through which lossy tokenizer."""
    work: tuple[str, ...] = ()
    """Hashes of its data and settings, by which retraining knows that they need no run."""
    data_profile: dict[str, float] = {}
    gate_scores: Annotated[dict[str, float], Added({})] = {}
    """In bits per the gate set's unit, by its digest."""
    task_scores: Annotated[tuple[TaskScore, ...], Added(())] = ()
    settings_key: Annotated[str, Added("")] = ""
    """A hash of the settings as they were given, before its start and its schedule were chosen."""
    effort: Annotated[Effort | None, Added(None)] = None
    trained_at: Annotated[str, Added("")] = ""
    """Unlike `decided_at`, a rollback or a promotion by hand leaves it as it is."""
    blamed_shards: Annotated[bool, Added(True)] = False
    """If it was rejected, whether that put any shard into quarantine."""

    @property
    def id(self) -> str:
        """Its checkpoint, from `base_output_directory`."""
        return f"{self.run_name}/checkpoints/{self.step}"

    @property
    def parent_id(self) -> str:
        return "/".join(self.lineage.parent.split("/")[-3:])

    @property
    def has_blamed(self) -> bool:
        return self.decision == "rejected" and self.blamed_shards

    def score_on(self, gate: Gate) -> float | None:
        return self.gate_scores.get(gate.digest, self.gate_bits_per_byte if gate == self.gate else None)

    def task_score(self, key: str, metric: str) -> TaskScore | None:
        return next((each for each in self.task_scores if (each.key, each.metric) == (key, metric)), None)

    def decided(self, decision: Decision, reason: str) -> "Candidate":
        trained_at = self.trained_at or self.decided_at or now()
        return self.replace(decision=decision, reason=reason, decided_at=now(), trained_at=trained_at)


class HashRange(NamedTuple):
    """A part of one of the registry's files of document hashes."""

    name: str
    start: int
    documents: int


class Quarantined(Frozen):
    """A shard that a model keeps out of training."""

    path: str
    size: int
    checksum: str
    cause: Cause
    reason: str
    since: str = ""
    run_name: str = ""
    hashes: tuple[HashRange, ...] = ()
    """Its new documents, which also stay out when another shard brings them."""
    is_whole: bool = True
    """False if it also holds documents that the model has trained on. Those stay in use."""
    exists: bool = True
    has_copies: bool = False
    """Whether other shards brought its documents on the last night that looked."""
    rejection: Annotated[str, Added("")] = ""
    """Why the candidate was rejected for which it is blamed."""

    @property
    def explanation(self) -> str:
        return f"{self.reason}. The rejection: {self.rejection}" if self.rejection else self.reason

    @property
    def content(self) -> tuple[int, str]:
        return self.size, self.checksum

    @property
    def is_listed(self) -> bool:
        """One that is gone is still remembered, in case it is delivered again."""
        return self.exists or self.has_copies


class SmallDelivery(NamedTuple):
    """New documents that are too few for a batch. They show that the feed is alive."""

    digest: str = ""
    written_at: float = 0.0


class Backlog(NamedTuple):
    """How many documents waited after the last night that looked."""

    documents: int
    keys: tuple[str, ...]  # of the data, the settings and the champion for which that holds


class Forgetting(Frozen):
    """One use of `headrace forget`. What it was asked is not kept, since that may name a person."""

    at: str
    documents: int
    withdrawn: tuple[str, ...]
    others: tuple[str, ...] = ()
    """The runs beside this model's that had seen them too. They stay, and can never join its line."""


def with_named_gate(fields: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a stored file that has its one gate set under `gate`, without a name."""
    if fields.get("gate") and not fields["gate_sets"]:
        return fields | {"gate_sets": {EVAL: fields["gate"]}}
    return fields


class Records(Stored):
    """`registry.json`."""

    candidates: tuple[Candidate, ...] = ()
    promotions: tuple[str, ...] = ()
    """The promoted candidates' ids. The last one is the champion."""
    gate_sets: Annotated[dict[str, Gate], Added({})] = {}
    """The pinned ones by name, in the order in which they joined."""
    outgrown: Annotated[dict[str, tuple[Gate, ...]], Added({})] = {}
    """What each gate set was before it grew."""
    quarantine: Annotated[tuple[Quarantined, ...], Added(())] = ()
    released: Annotated[tuple[tuple[int, str], ...], Added(())] = ()
    """The size and checksum of each shard that was freed by hand, and so is not taken for junk again."""
    quarantine_edits: Annotated[int, Added(0)] = 0
    """Those made by hand. Each gives retraining new work, though no file has changed."""
    waiting: Annotated[SmallDelivery, Added(SmallDelivery())] = SmallDelivery()
    backlog: Annotated[Backlog | None, Added(None)] = None
    stalled: Annotated[tuple[str, ...], Added(())] = ()
    """The runs since the last promotion that had new data."""
    ban: Annotated[str, Added("")] = ""
    """The name of the file with the hashes of all forgotten documents."""
    forgettings: Annotated[tuple[Forgetting, ...], Added(())] = ()
    is_erasing: Annotated[bool, Added(False)] = False
    """The last of those has not yet removed every copy."""

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return with_named_gate(super()._upgraded(fields))

    def find(self, id: str) -> Candidate | None:
        return next((each for each in reversed(self.candidates) if each.id == id), None)

    @property
    def champion(self) -> Candidate | None:
        return self.find(self.promotions[-1]) if self.promotions else None

    @property
    def quarantined(self) -> dict[str, Quarantined]:
        return {each.path: each for each in self.quarantine if each.is_listed}

    def standing(self, candidate: Candidate) -> str:
        return "champion" if candidate.id in self.promotions[-1:] else candidate.decision.replace("_", " ")

    def line_of(self, candidate: Candidate) -> list[Candidate]:
        """It and the candidates that it descends from, itself first."""
        left = {each.id: each for each in self.candidates}
        line = [candidate]
        while parent := left.pop(line[-1].parent_id, None):
            line.append(parent)
        return line

    def since(self, candidate: Candidate) -> tuple[Candidate, ...]:
        """It and those that were entered after it."""
        return self.candidates[[each.id for each in self.candidates].index(candidate.id) :]

    def has_withdrawn_parent(self, candidate: Candidate) -> bool:
        parent = self.find(candidate.parent_id)
        return parent is not None and parent.decision in ("rolled_back", "withdrawn")

    def _rivals(self) -> list[Candidate]:
        """The promoted models that a candidate has to match. Promoting one by hand accepts what it has lost."""
        by_id = {each.id: each for each in self.candidates}
        promoted = [by_id[id] for id in self.promotions]
        return promoted[max((at for at, each in enumerate(promoted) if each.reason == BY_HAND), default=0) :]

    def best_on(self, gate: Gate, scoring: str) -> Candidate | None:
        rivals = (each for each in self._rivals() if each.scoring == scoring and each.score_on(gate))
        return min(rivals, key=lambda each: each.score_on(gate) or 0, default=None)

    def best_on_task(self, key: str, metric: str) -> Candidate | None:
        """Of several that are equally good, the latest."""
        found = ((each, each.task_score(key, metric)) for each in reversed(self._rivals()))
        signed = [(each, score.value if score.higher_is_better else -score.value) for each, score in found if score]
        return max(signed, key=lambda each: each[1])[0] if signed else None

    def with_task_scores(self, id: str, scores: Sequence[TaskScore]) -> "Records":
        """They take the place of earlier ones with their labels."""

        def with_them(candidate: Candidate) -> Candidate:
            by_label = {each.label: each for each in (*candidate.task_scores, *scores)}
            return candidate.replace(task_scores=tuple(by_label.values()))

        return self.replace(candidates=tuple(with_them(each) if each.id == id else each for each in self.candidates))

    def with_scores(self, id: str, gate_scores: dict[str, float], scoring: str) -> "Records":
        scores = {"gate_scores": gate_scores, "scoring": scoring}
        candidates = (each.replace(**scores) if each.id == id else each for each in self.candidates)
        return self.replace(candidates=tuple(candidates))

    def with_entry(self, candidate: Candidate) -> "Records":
        """Adds or replaces it. A newly promoted one becomes the champion, and the first pins its gate set."""
        known = tuple(candidate if each.id == candidate.id else each for each in self.candidates)
        records = self.replace(candidates=known if self.find(candidate.id) else (*known, candidate))
        if candidate.decision != "promoted":
            return records.replace(promotions=tuple(id for id in self.promotions if id != candidate.id))
        promotions = tuple(dict.fromkeys((*self.promotions, candidate.id)))
        stalled = self.stalled if promotions == self.promotions else ()
        gate_sets = self.gate_sets or ({EVAL: candidate.gate} if candidate.gate else {})
        return records.replace(promotions=promotions, gate_sets=gate_sets, stalled=stalled)

    def with_stalled(self, run_name: str) -> "Records":
        return self.replace(stalled=tuple(dict.fromkeys((*self.stalled, run_name))))

    def with_gates(self, gates: Mapping[str, Gate]) -> "Records":
        """Pins those whose names are new, and those that have grown from a pinned one."""
        pinned, outgrown = dict(self.gate_sets), dict(self.outgrown)
        for name, gate in gates.items():
            if name not in pinned:
                pinned[name] = gate
            elif gate.grown_from == pinned[name].digest:
                outgrown[name] = (*outgrown.get(name, ()), pinned[name])
                pinned[name] = gate
        return self.replace(gate_sets=pinned, outgrown=outgrown)

    def with_gate_replaced(self, name: str, gate: Gate | None) -> "Records":
        """By one with other documents, or by none. The scores on the old one no longer count."""
        old = self.gate_sets[name], *self.outgrown.get(name, ())
        pinned = {key: each for key, each in (self.gate_sets | {name: gate}).items() if each}
        outgrown = {key: each for key, each in self.outgrown.items() if key != name}
        # Or promoting one of them by hand could pin the old set again.
        candidates = tuple(each.replace(gate=None) if each.gate in old else each for each in self.candidates)
        return self.replace(gate_sets=pinned, outgrown=outgrown, candidates=candidates)

    def with_withdrawn(self, reasons: Mapping[str, str], has_checkpoint: Callable[[Candidate], bool]) -> "Records":
        """`reasons` are by run. The champion becomes the last promoted model that is left and can still be loaded."""
        records = self
        for each in self.candidates:
            if each.run_name in reasons and each.decision != "withdrawn":
                records = records.with_entry(each.decided("withdrawn", reasons[each.run_name])).replace(stalled=())
        while records.promotions != self.promotions and records.champion and not has_checkpoint(records.champion):
            records = records.replace(promotions=records.promotions[:-1])
        return records

    def with_quarantined(self, shards: Iterable[Quarantined]) -> "Records":
        """One that is there already keeps its date and its reason, and holds the further documents too."""
        entries = {each.path: each for each in self.quarantine}
        for shard in shards:
            held = entries.get(shard.path)
            if held and held.content == shard.content:
                hashes = tuple(dict.fromkeys(held.hashes + shard.hashes))
                entries[shard.path] = held.replace(hashes=hashes, is_whole=held.is_whole or shard.is_whole)
            else:
                entries[shard.path] = shard.replace(since=now())
        return self.replace(quarantine=tuple(entries.values()))

    def without_quarantined(self, is_freed: Callable[[Quarantined], bool]) -> "Records":
        return self.replace(quarantine=tuple(each for each in self.quarantine if not is_freed(each)))

    def back_at(self, id: str) -> "Records":
        """Withdraws all later promotions, and their scores with them."""
        records = self.replace(stalled=())
        for later in filter(None, map(self.find, self.promotions[self.promotions.index(id) + 1 :])):
            records = records.with_entry(later.decided("rolled_back", "rolled back by hand"))
        return records


Judge = Callable[[Records], tuple[Decision, str]]

_parsed = functools.lru_cache(1)(Records.parse)  # `serve` keeps looking at it, and a year makes it long


class ModelLocation(Protocol):
    """The settings that say where a model's registry is."""

    @property
    def base_output_directory(self) -> str: ...

    @property
    def model_name(self) -> str: ...


class Registry:
    """One file for each model, beside the runs that it names. Every change is one atomic step, and safe to repeat."""

    def __init__(self, base_output_directory: str, model_name: str) -> None:
        self.base = base_output_directory
        self.model_name = model_name
        self.folder = f"{base_output_directory}/.registry/{model_name}"
        self.path = f"{self.folder}/registry.json"
        self.hashes = f"{self.folder}/hashes"  # of the documents that each night added, and of junk
        self.scores = f"{self.folder}/scores"  # on each document of the gate sets
        self.ledgers = f"{self.folder}/ledgers"  # of the files that each night's documents came from
        self.gate_ledgers = f"{self.folder}/gate-ledgers"  # the same for the gate sets' documents
        self.nights = f"{self.folder}/nights.json"  # those without a candidate
        self.alerts = f"{self.folder}/alerts.json"
        self.publishing = f"{self.folder}/publishing.json"  # where its last night published to
        self.history = f"{self.folder}/history.html"

    @classmethod
    def of(cls, output: ModelLocation) -> "Registry":
        return cls(output.base_output_directory, output.model_name)

    @classmethod
    def named_by(cls, name: str) -> "Registry | None":
        """If the name is like `runs/news@champion`."""
        name = name.strip().rstrip("/")
        if not name.endswith(CHAMPION):
            return None
        base, _, model_name = storage.absolute(name).removesuffix(CHAMPION).rpartition("/")
        return cls(base, model_name)

    def read(self) -> Records:
        try:
            return _parsed(storage.read(self.path), self.path)
        except FileNotFoundError:
            return Records()

    def gate_splits(self, gates: Mapping[str, Gate]) -> dict[str, Split]:
        return {name: gate.split(self.folder, name) for name, gate in gates.items()}

    def ledger_of(self, run_name: str) -> str:
        return f"{self.ledgers}/{run_name}"

    def ban_path(self, records: Records) -> str:
        return f"{self.folder}/{records.ban}" if records.ban else ""

    def scores_path(self, candidate: Candidate, gate: Gate) -> str:
        return f"{self.scores}/{candidate.run_name}-{candidate.step}-{gate.digest}.npy"

    def task_result_path(self, candidate: Candidate, key: str) -> str:
        return f"{self.scores}/{candidate.run_name}-{candidate.step}-{key}.json"

    def run_folder(self, candidate: Candidate) -> RunFolder:
        return RunFolder(f"{self.base}/{candidate.run_name}")

    def checkpoint(self, candidate: Candidate) -> str:
        if candidate.step not in self.run_folder(candidate).checkpoint_steps():
            raise SettingsError(
                f"{self.base}/{candidate.id}, a promoted checkpoint of the model {self.model_name}, is gone. "
                "Restore it, choose another with `headrace promote`, or retrain with from_scratch=true."
            )
        return f"{self.base}/{candidate.id}"

    def champion_checkpoint(self) -> str:
        champion = self.read().champion
        if not champion:
            raise SettingsError(
                f"The model {self.model_name} has no champion yet in {self.base}. Name the model that you mean."
            )
        return self.checkpoint(champion)

    def change(self, change: Callable[[Records], Records]) -> Records:
        results = []

        def changed(content: bytes | None) -> bytes:
            before = Records() if content is None else _parsed(content, self.path)
            records = change(before)
            results.append(records)
            if records.champion and records.champion.id not in before.promotions:
                self.run_folder(records.champion).pin(records.champion.step, self.model_name)
            return records.model_dump_json(indent=1).encode()

        storage.update(self.path, changed)
        return results[-1]

    def submit(
        self,
        candidate: Candidate,
        judge: Judge,
        gates: Mapping[str, Gate],
        to_blame: Sequence[Quarantined] = (),
        had_new_data: bool = False,
    ) -> Records:
        """Judges a candidate against the registry as it is at that instant. A decision that was made stands.
        A promotion pins `gates`, and a rejection quarantines `to_blame`."""

        def decided(records: Records) -> Records:
            if known := records.find(candidate.id):
                entry = candidate.replace(**known.model_dump(include=_DECISION_FIELDS))
            else:
                entry = candidate.decided(*judge(records))
                entry = entry.replace(blamed_shards=entry.decision == "rejected" and bool(to_blame))
            if entry.decision == "promoted":
                return records.with_gates(gates).with_entry(entry)
            records = records.with_entry(entry)
            if known:
                return records
            if entry.blamed_shards:
                records = records.with_quarantined(each.replace(rejection=entry.reason) for each in to_blame)
            return records.with_stalled(entry.run_name) if had_new_data else records

        return self.change(decided)

    def promote(self, candidate: Candidate) -> Records:
        """Whatever its score. Promoting an earlier champion rolls the later ones back.
        Promoting a rejected candidate frees the shards that were blamed for it."""
        name = candidate.run_name

        def promoted(records: Records) -> Records:
            if gone := next((x for x in records.candidates if (x.run_name, x.decision) == (name, "withdrawn")), None):
                raise SettingsError(f"{name} was withdrawn for good: {gone.reason}.")
            if candidate.id in records.promotions:
                return records.back_at(candidate.id)
            records = records.with_entry((records.find(candidate.id) or candidate).decided("promoted", BY_HAND))
            return records.without_quarantined(lambda each: (each.cause, each.run_name) == ("rejected", name))

        return self.change(promoted)

    def roll_back(self) -> Records:
        records = self.read()
        previous = records.find(records.promotions[-2]) if len(records.promotions) > 1 else None
        if not previous:
            raise SettingsError(f"The model {self.model_name} has no earlier champion to roll back to.")
        self.checkpoint(previous)
        return self.promote(previous)


def records_in(base_output_directory: str) -> dict[str, Records]:
    """Of every model there, by its name."""
    models = storage.list_folder(f"{base_output_directory}/.registry").folders
    return {model: Registry(base_output_directory, model).read() for model in models}


def resolved(name: str) -> str:
    """The present checkpoint of a name like `runs/news@champion`. Any other is returned as it is."""
    registry = Registry.named_by(name)
    return registry.champion_checkpoint() if registry else name
