"""`retraining.json`: what a night starts from, trains on and is judged on. An interrupted night goes on by it."""

from typing import Annotated

from configs.run_config import RunConfig
from headrace import storage
from headrace.curation.gate_copies import GateSets
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import EVAL, Split
from headrace.registry import Quarantined, RetrainOn
from headrace.run_folder import RunFolder
from headrace.schema import Added, Frozen, Stored
from tpu_jobs.protocol.history import last_job


class Selection(Frozen):
    trained_on: RetrainOn
    train: Split
    new_documents: int
    replayed_documents: int
    data_fingerprint: str
    """Of all the data that it was chosen from."""
    to_blame: tuple[Quarantined, ...] = ()
    """What goes into quarantine if the candidate is rejected."""
    spared: tuple[Quarantined, ...] = ()
    """The other shards with new documents."""
    files: tuple[tuple[str, int], ...] = ()
    """The path and size of each delivered shard."""
    seen_shards: tuple[str, ...] = ()
    """By content: those of which the candidate's line has seen every document, so that none is looked up again."""
    unseen_documents: Annotated[int | None, Added(None)] = None
    """All that the champion's line has not seen. `new_documents` are the first of them in the night's queue."""
    queued_documents: Annotated[int | None, Added(None)] = None
    """Those, and under `from_scratch` all the others after them."""
    blamed_documents: Annotated[int, Added(0)] = 0
    withheld_documents: Annotated[int, Added(0)] = 0
    batches: Annotated[float | None, Added(None)] = None
    """About how many its new documents and their replay fill."""

    @property
    def leaves_some_out(self) -> bool:
        """As more is new than `steps` reaches."""
        return self.new_documents < (self.unseen_documents or 0)

    @property
    def is_intact(self) -> bool:
        files = (shard.layout.file if shard.layout else shard.file for shard in self.train.shards)
        return all(file == storage.stat(file.path) for file in files)


class NightPlan(Stored):
    parent: str
    gate: Gate | None
    gate_sets: Annotated[dict[str, Gate], Added({})] = {}
    selection: Annotated[Selection | None, Added(None)] = None

    @property
    def gates(self) -> dict[str, Gate]:
        return self.gate_sets or ({EVAL: self.gate} if self.gate else {})

    @property
    def is_on_new_data(self) -> bool:
        return bool(self.selection and self.selection.trained_on == "new")

    def gate_splits(self, config: RunConfig) -> dict[str, Split]:
        return {name: gate.split(config.registry.folder, name) for name, gate in self.gates.items()}

    def to_avoid(self, config: RunConfig) -> GateSets:
        return GateSets(tuple(self.gate_splits(config).values()), "c4" in config.curation.quality_filters)


def selection_of(folder: RunFolder) -> Selection | None:
    return plan.selection if (plan := NightPlan.load_if_present(folder.retraining)) else None


def champions_files(config: RunConfig) -> set[tuple[str, int]]:
    """If one of these looks new or unreadable, a setting has changed and not the shard."""
    champion = config.registry.read().champion
    return (
        {*selection.files} if champion and (selection := selection_of(config.registry.run_folder(champion))) else set()
    )


def plan_if_begun(folder: RunFolder) -> NightPlan | None:
    """An interrupted run goes on as it began, whatever has been promoted or quarantined since."""
    job = last_job(folder)
    begun = folder.checkpoint_steps() or (job and not storage.stat(job.outcome))
    return NightPlan.load_if_present(folder.retraining) if begun else None
