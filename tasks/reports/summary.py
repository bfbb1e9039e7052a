"""`summary.json`: how a run ended, for scripts."""

from typing import Any, Literal

from headrace.schema import Stored
from headrace.stores.registry import Candidate
from tpu_jobs.records.spec import JobResult

Status = Literal["completed", "skipped", "failed", "cancelled"]
SummaryFields = dict[str, Any]  # those that a chain of stages decides


class RunSummary(Stored):
    status: Status
    run_name: str
    run_dir: str
    model_name: str
    started_at: str
    steps: int = 0
    stopped_by: str | None = None
    train_loss: float | None = None
    eval_loss: float | None = None
    eval_bits_per_byte: float | None = None
    gate_bits_per_byte: float | None = None
    promotion: str | None = None
    """The registry's decision on a retraining run."""
    reason: str | None = None
    """For that decision, or for skipping."""
    attempts: int = 0
    chip_hours: float = 0
    goodput: float | None = None
    sample: str | None = None
    error: str | None = None
    stages: dict[str, dict[str, Any]]

    def scores(self) -> dict[str, float]:
        """Those that it has, by their labels."""
        losses = {"Training loss": self.train_loss, "Evaluation loss": self.eval_loss}
        scores = losses | {"Bits per byte": self.eval_bits_per_byte}
        return {label: value for label, value in scores.items() if value is not None}


def of_result(result: JobResult) -> SummaryFields:
    evaluation = result.evaluation or {}
    scores = {"eval_loss": evaluation.get("loss"), "eval_bits_per_byte": evaluation.get("bits_per_byte")}
    return scores | result.model_dump(include={"steps", "stopped_by", "train_loss", "sample", "gate_bits_per_byte"})


def of_skipped(earlier: Candidate) -> SummaryFields:
    return {"status": "skipped", "reason": f"The data and settings are those of {earlier.run_name}."}
