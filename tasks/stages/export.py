"""Stage: write a model for a server."""

from typing import Any

from configs.retraining import ExportFormat
from tasks.reports.description import Description
from tasks.reports.model_card import model_card
from tasks.runners.stage import stage
from tpu_jobs.huggingface.sources import open_run


@stage("export")
def export_model(
    model: str, target: str, format: ExportFormat, dtype: str | None = None
) -> tuple[dict[str, Any], Description]:
    import jax

    jax.config.update("jax_platforms", "cpu")  # a job may be using this machine's accelerators
    from tpu_jobs.exporting.export import export

    run = open_run(model)
    done = export(run, target, model_card(run), format, dtype)
    return done._asdict(), Description(f"{run.checkpoint} is in {done.path}, in {done.dtype}", done._asdict())
