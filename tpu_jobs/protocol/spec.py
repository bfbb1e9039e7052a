"""What a job is told, and what it answers. Both travel as JSON in the job's folder."""

import json
import re
from typing import Annotated, Any, Literal, Self

from configs.loader import build
from configs.run_config import RunConfig, added_settings, setting_names
from headrace import storage
from headrace.datasets.manifest import EVAL, Split
from headrace.errors import DataError, HeadraceError, SettingsError, TransientError, in_words
from headrace.schema import Added, DamagedFileError, Frozen, Role, Stored, fingerprint
from tpu_jobs.accelerators import libtpu_environment, without_default_flags
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.step_plan import ChosenPlan, StepPlan

ExitKind = Literal["completed", "settings", "data", "transient", "failed", "crashed", "preempted", "lost"]
_ERRORS: dict[ExitKind, type[HeadraceError]] = {
    "settings": SettingsError,
    "data": DataError,
    "transient": TransientError,
    "failed": HeadraceError,
}
# XLA or libtpu raised, did not start, ran out of memory, ended the process or hung.
_DEVICE_FAILURE = re.compile(
    "JaxRuntimeError: |Unable to initialize backend|does not fit the device|The trainer ended with|made no progress"
)


class JobSpec(Stored):
    config: RunConfig
    architecture: Architecture
    manifest_path: str
    data_fingerprint: str
    tokenizer_fingerprint: str | None
    gate: Split | None = None
    """The documents on which a candidate for promotion is scored."""
    other_gates: Annotated[tuple[Split, ...], Added(())] = ()
    keeps_optimizer: Annotated[bool, Added(False)] = False
    """It takes the optimizer's state from the checkpoint at `load_parameters_path` too."""
    keeps_answers: Annotated[bool, Added(False)] = False
    """It rehearses the answers that this checkpoint's run did, which are those of their line's starting model."""
    gate_bars: Annotated[tuple[float, ...], Added(())] = ()
    """For each gate set, the bits per byte above which the model is tried averaged with the one it started from."""
    only_scores: Annotated[bool, Added(False)] = False
    """It trains nothing, and scores the model at `load_parameters_path` on the sets and `eval_tasks`."""
    chosen_plan: Annotated[ChosenPlan | None, Added(None)] = None
    gpu_bytes: Annotated[int, Added(0)] = 0
    """The memory of each of its cards, if it is known to have any."""
    avoids_cudnn: Annotated[bool, Added(False)] = False

    @property
    def work(self) -> str:
        """Equal for two jobs with the same result, wherever they run."""
        inputs = self.data_fingerprint, self.tokenizer_fingerprint, self.gate and self.gate.content_fingerprint
        settings = self.config.settings_with(Role.TRAINED_MODEL | Role.OUTPUTS)
        return fingerprint(
            settings, self.architecture, *inputs, *(each.content_fingerprint for each in self.other_gates)
        )

    def libtpu_environment(self) -> dict[str, str]:
        is_refused = self.chosen_plan and not self.chosen_plan.default_flags
        return libtpu_environment(without_default_flags(self.config) if is_refused else self.config)

    def without_speedups(self) -> Self:
        """The same work without what Headrace chose for speed."""
        return self._with_safe_plan().replace(avoids_cudnn=self.gpu_bytes > 0)

    def safer(self) -> Self:
        """cuDNN goes last, since plain attention costs the most."""
        return self.without_speedups() if self._with_safe_plan() == self else self._with_safe_plan()

    def _with_safe_plan(self) -> Self:
        """And without the default flags."""
        chosen = self.chosen_plan
        if not chosen:
            return self.replace(config=without_default_flags(self.config))
        safe = StepPlan.as_set(self.config).replace(gradient_accumulation_steps=chosen.plan.gradient_accumulation_steps)
        config = without_default_flags(self.config) if chosen.default_flags else self.config
        return self.replace(config=config, chosen_plan=chosen.replace(plan=safe))


def placement_of(job: JobFolder) -> RunConfig:
    """Only the settings that find the job's machines, so that one which a later release started can be released."""
    settings = added_settings()
    try:
        for group in json.loads(storage.read(job.spec))["config"].values():
            settings |= group
        return build([{key: settings[key] for key in setting_names(Role.PLACEMENT)}])
    except SettingsError as error:
        raise HeadraceError(f"{job.spec} was written by a later release: {error} Upgrade Headrace.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError(f"{job.spec} is damaged or was not written by Headrace: {error}") from error


class ExampleScores(Frozen):
    """One metric of a task."""

    value: float
    higher_is_better: bool
    examples: tuple[float, ...]
    """Each one's value. None are given if the metric is not their mean."""


class TaskResult(Stored):
    """What a name in `eval_tasks` gives."""

    key: str
    """Of the task and how it was asked. Results compare only if this is equal."""
    figures: dict[str, dict[str, float]]
    """The metrics of the tasks and groups that it stands for."""
    metrics: dict[str, ExampleScores]
    """Those by which models are compared, the main one first."""


class JobResult(Stored):
    steps: int
    stopped_by: Literal["steps", "end_of_data"]
    train_loss: float | None
    evaluations: dict[str, dict[str, Any]]
    """The last scores on each evaluation set."""
    tally: dict[str, int]
    positions: int
    """In all batches, full or not."""
    sample: str | None
    rehearsed_answers: Annotated[int, Added(0)] = 0
    gate_bits_per_byte: float | None = None
    gate_tokens_per_byte: Annotated[float | None, Added(None)] = None
    starting_scores: Annotated[dict[str, dict[str, Any]], Added({})] = {}
    """Of the model that the run started from, on each set and the gate set."""
    averaged: Annotated[bool, Added(False)] = False
    skipped_steps: Annotated[int, Added(0)] = 0
    skipped_tokens: Annotated[int, Added(0)] = 0
    task_results: Annotated[dict[str, TaskResult], Added({})] = {}
    chat: Annotated[TaskResult | None, Added(None)] = None
    """How far a chat model that read documents has moved from the answers that it did not rehearse."""

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        only_set = {EVAL: fields["evaluation"]} if fields.get("evaluation") else {}
        return super()._upgraded({"evaluations": only_set} | fields)

    @property
    def evaluation(self) -> dict[str, Any] | None:
        return self.evaluations.get(EVAL)


class Diverged(HeadraceError):
    """Training has ruined the model."""


class ExitRecord(Stored):
    kind: ExitKind
    message: str = ""
    result: JobResult | None = None
    diverged: Annotated[bool, Added(False)] = False
    """No kind of its own, which an older `logs` or `cancel` could not read."""

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        if error.__cause__ and type(error.__cause__).__name__ == "JaxRuntimeError":  # a save met a device's fault
            error = error.__cause__
        if isinstance(error, Diverged):
            return cls(kind="failed", message=str(error), diverged=True)
        if isinstance(error, HeadraceError):
            return cls(kind=next(kind for kind, base in _ERRORS.items() if isinstance(error, base)), message=str(error))
        if words := in_words(error):
            return cls(kind="failed", message=words)
        if "RESOURCE_EXHAUSTED" in str(error):
            fix = "Lower the batch size, or raise gradient_accumulation_steps."
            return cls(kind="settings", message=f"The step does not fit the device. {fix} {str(error)[:300]}")
        return cls(kind="crashed", message=f"{type(error).__name__}: {str(error)[:1000]}")

    @property
    def is_device_failure(self) -> bool:
        """The hardware, a compiler flag or the step's plan may be the cause."""
        return self.kind in ("crashed", "lost", "settings") and bool(_DEVICE_FAILURE.search(self.message))

    def error(self) -> HeadraceError:
        if self.diverged:
            return Diverged(self.message)
        return _ERRORS.get(self.kind, HeadraceError)(self.message)


class Heartbeat(Stored):
    seconds: float
    """Since the host's supervisor started."""
    quiet_seconds: float
    """Since the trainer last showed progress."""
    steps_done: int
    steps_planned: int
    started_at: Annotated[float | None, Added(None)] = None
    """By the host's wall clock."""
    spent: Annotated[dict[str, float], Added({})] = {}
    """Its seconds, by activity."""
