"""`summary.json`: how a run ended, for scripts."""

from typing import Annotated, Any, Literal

from headrace.datasets.manifest import Manifest
from headrace.run_folder import RunFolder
from headrace.schema import Added, Stored
from tpu_jobs.progress import Rollback
from tpu_jobs.protocol.spec import JobResult

Status = Literal["completed", "skipped", "failed", "cancelled"]
SummaryFields = dict[str, Any]  # those that a chain of stages decides

# Up to 0.2.0, only the error's words told these.
_CAUSES_IN_OLD_ERRORS = {"Training diverged": "divergence", "The run is paused": "pause"}


class RunSummary(Stored):
    status: Status
    run_name: str
    run_dir: str
    model_name: str
    started_at: str
    steps: int = 0
    stopped_by: str | None = None
    """`steps` or `end_of_data`; for a run that did not complete, `max_chip_hours`, `divergence` or `pause`."""
    train_loss: float | None = None
    eval_loss: float | None = None
    eval_bits_per_byte: float | None = None
    eval_data: Annotated[str | None, Added(None)] = None
    """What those two were measured on, with a fingerprint of its content."""
    gate_bits_per_byte: float | None = None
    evaluations: Annotated[dict[str, dict[str, Any]], Added({})] = {}
    tasks: Annotated[dict[str, dict[str, Any]], Added({})] = {}
    task_score: Annotated[float | None, Added(None)] = None
    """The mean of each task's main metric, negated where lower is better."""
    weights: Annotated[int | None, Added(None)] = None
    rollbacks: Annotated[tuple[Rollback, ...], Added(())] = ()
    promotion: str | None = None
    """The registry's decision on a retraining run."""
    reason: str | None = None
    """For that decision, or for skipping."""
    new_documents: Annotated[int | None, Added(None)] = None
    """Of a retraining run: those that the champion's line had not seen, and that its steps reached."""
    waiting_documents: Annotated[int | None, Added(None)] = None
    """Those that the champion's line had still not seen when it ended, outside quarantine."""
    replayed_documents: Annotated[int | None, Added(None)] = None
    quarantined: Annotated[tuple[str, ...], Added(())] = ()
    """Every path that was in the model's quarantine when a retraining run ended."""
    published: Annotated[str | None, Added(None)] = None
    """The folder under `publish_to` that `current` named when a retraining run ended, if that is the champion's."""
    trials: Annotated[tuple[dict[str, Any], ...], Added(())] = ()
    """Of `tune`, the best first."""
    best: Annotated[dict[str, Any] | None, Added(None)] = None
    attempts: int = 0
    chip_hours: float = 0
    goodput: float | None = None
    paid_seconds: Annotated[dict[str, float], Added({})] = {}
    """The time for which the machines were held, by what it went to."""
    sample: str | None = None
    error: str | None = None
    stages: dict[str, dict[str, Any]]

    @classmethod
    def _upgraded(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for start, cause in _CAUSES_IN_OLD_ERRORS.items():
            if str(fields.get("error")).startswith(start):
                fields = fields | {"stopped_by": cause}
        return super()._upgraded(fields)

    def without_stages(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"stages", "sample", "format_version"})


def attach_summary(error: BaseException, summary: RunSummary | None) -> None:
    """Whatever ends a run carries its summary, even a KeyboardInterrupt."""
    error.summary = summary  # type: ignore[attr-defined]


def summary_of(error: BaseException | None) -> RunSummary | None:
    return getattr(error, "summary", None)


def data_names(manifest: Manifest) -> dict[str, str]:
    """For each set: what tells whether two runs were scored on the same documents."""
    return {name: f"{split.name} ({split.content_fingerprint[:8]})" for name, split in manifest.eval_sets.items()}


def eval_data_of(folder: RunFolder) -> dict[str, str]:
    manifest = Manifest.load_if_present(folder.manifest)
    return data_names(manifest) if manifest else {}


def set_figures(scores: dict[str, Any], start: dict[str, Any] | None = None) -> dict[str, Any]:
    """`start` are the starting model's scores on the same set."""
    figures = {key: scores[key] for key in ("loss", "bits_per_byte", "documents")} | {"tokens": scores["total_weights"]}
    if "exact_match" in scores:
        figures["exact_match"] = scores["exact_match"]
    if start:
        figures |= {"start_loss": start["loss"], "start_bits_per_byte": start["bits_per_byte"]}
        figures["loss_change"] = scores["loss"] - start["loss"]
    return figures


def evaluations_of(result: JobResult) -> dict[str, dict[str, Any]]:
    """A starting score counts only if it is of the same data: a resumed run may have other sets."""
    figures = {}
    for name, scores in result.evaluations.items():
        start = result.starting_scores.get(name, {})
        same_data = all(start.get(key) == scores[key] for key in ("total_weights", "text_bytes", "documents"))
        figures[name] = set_figures(scores, start if same_data else None)
    return figures


def of_result(result: JobResult) -> SummaryFields:
    evaluation = result.evaluation or {}
    scores = {"eval_loss": evaluation.get("loss"), "eval_bits_per_byte": evaluation.get("bits_per_byte")}
    scores["evaluations"] = evaluations_of(result)
    return scores | result.model_dump(include={"steps", "stopped_by", "train_loss", "sample", "gate_bits_per_byte"})
