"""Stage: release stray slices."""

from headrace.errors import HeadraceError, counted
from tasks.runners.stage import Description, Stage, Table
from tpu_jobs.launchers.cloud.sweep import Swept, sweep


def describe(swept: Swept) -> Description:
    strays = sum(verdict.stray for verdict in swept.verdicts)
    action = "would be released" if swept.dry_run else "released"
    rows = [(each.name, each.zone, action if each.stray else "kept", each.reason, each.job) for each in swept.verdicts]
    return Description(
        f"{counted(strays, 'slice')} {action}, {len(rows) - strays} kept",
        {"strays": strays, "kept": len(rows) - strays},
        tables=[Table(("Slice", "Zone", "", "Why", "Job"), rows)] * bool(rows),
        warnings=swept.warnings,
    )


def _require_complete(swept: Swept) -> None:
    if swept.errors:
        raise HeadraceError("\n".join(swept.errors))


SWEEP = Stage("sweep", sweep, describe, _require_complete)
