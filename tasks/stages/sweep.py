"""Stage: release stray slices."""

from configs.run_config import RunConfig
from headrace.errors import HeadraceError, counted
from tasks.reports.description import Description, Table
from tasks.runners.stage import stage
from tpu_jobs.launchers.sweep import SweepResult, sweep


def _require_complete(swept: SweepResult) -> None:
    if swept.errors:
        raise HeadraceError("\n".join(swept.errors))


@stage("sweep", _require_complete)
def sweep_slices(config: RunConfig, dry_run: bool = False) -> tuple[SweepResult, Description]:
    swept, action = sweep(config, dry_run), "would be released" if dry_run else "released"
    rows = [(each.name, each.zone, action if each.stray else "kept", each.reason, each.job) for each in swept.slices]
    strays = sum(each.stray for each in swept.slices)
    counts = {"strays": strays, "kept": len(rows) - strays}
    headline = f"{counted(strays, 'slice')} {action}, {counts['kept']} kept"
    tables = [Table(("Slice", "Zone", "", "Why", "Job"), rows)] if rows else []
    return swept, Description(headline, counts, tables=tables, warnings=swept.warnings)
