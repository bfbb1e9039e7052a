"""One night of retraining: what it knows of its model's registry, and its plan."""

from collections.abc import Callable
from typing import Annotated, Any

from configs.run_config import RunConfig
from headrace import storage
from headrace.curation.gate_copies import GateSets
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import Split
from headrace.registry import Candidate, Quarantined, Records, Registry, RetrainOn, with_named_gate
from headrace.run_folder import RunFolder
from headrace.schema import Added, Frozen, Stored
from tpu_jobs.protocol.history import last_job


class Selection(Frozen):
    """What a night trains on."""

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
    """`retraining.json`: what a night starts from, is judged on and trains on."""

    parent: str = ""
    gate_sets: Annotated[dict[str, Gate], Added({})] = {}
    selection: Annotated[Selection | None, Added(None)] = None
    keeps_answers: Annotated[bool, Added(False)] = False
    """It rehearses what its parent did. One that was promoted by hand is accepted as it is, and answers anew."""

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return with_named_gate(super()._upgraded(fields))

    @property
    def is_on_new_data(self) -> bool:
        return bool(self.selection and self.selection.trained_on == "new")


def selection_of(folder: RunFolder) -> Selection | None:
    plan = NightPlan.load_if_present(folder.retraining)
    return plan.selection if plan else None


def plan_if_begun(folder: RunFolder) -> NightPlan | None:
    """An interrupted run goes on as it began, whatever has been promoted or quarantined since."""
    job = last_job(folder)
    begun = folder.checkpoint_steps() or (job and not storage.stat(job.outcome))
    return NightPlan.load_if_present(folder.retraining) if begun else None


class Night:
    """What the stages of a night share. Making one only reads.

    `records` is the registry as it was last read or written. Somebody may promote, roll back or release a shard
    meanwhile, so the flow calls `reread` after a long wait, and every write applies to the registry as it is then.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config  # it gains the run's name, and then the start and schedule of the plan
        self.registry = Registry.of(config.output)
        self.records = self.registry.read()
        self.plan = NightPlan()
        self.is_resumed = False

    @property
    def name(self) -> str:
        return self.config.output.run_name

    @property
    def champion(self) -> Candidate | None:
        return self.records.champion

    @property
    def gates(self) -> dict[str, Gate]:
        """The sets that tonight's candidate is judged on, by name."""
        return self.plan.gate_sets

    def gates_to_withhold(self) -> GateSets:
        """Their copies are kept out of the training data."""
        splits = self.registry.gate_splits(self.gates)
        return GateSets(tuple(splits.values()), "c4" in self.config.curation.quality_filters)

    def champions_files(self) -> set[tuple[str, int]]:
        """By path and size. If one of these looks new or unreadable, a setting has changed and not the shard."""
        selection = selection_of(self.registry.run_folder(self.champion)) if self.champion else None
        return set(selection.files) if selection else set()

    def take_name(self, run_name: str) -> None:
        self.config = self.config.replace(run_name=run_name)
        self.is_resumed = plan_if_begun(self.config.run_folder) is not None

    def reread(self) -> None:
        self.records = self.registry.read()

    def write(self, change: Callable[[Records], Records]) -> None:
        """Changes the registry in one atomic step. A change that changes nothing is not written."""
        if change(self.records) != self.records:
            self.records = self.registry.change(change)

    def save_selection(self, selection: Selection) -> None:
        self.plan = self.plan.replace(selection=selection)
        self.plan.save(self.config.run_folder.retraining)
