"""Stage: list what the model keeps out of training, with the reasons."""

from configs.run_config import RunConfig
from headrace.errors import counted
from tasks.reports.description import Description
from tasks.reports.history import quarantine_table
from tasks.runners.stage import stage

_LOGGED_SHARDS = 20


@stage("quarantine")
def list_quarantine(config: RunConfig) -> tuple[None, Description]:
    held = config.registry.read().quarantined
    warnings = [f"{path} is in quarantine: {each.reason}." for path, each in [*held.items()][-_LOGGED_SHARDS:]]
    headline = f"{counted(len(held), 'shard')} kept out; `headrace quarantine --release PATH` frees one"
    counts = {"shards": len(held), "reasons": {path: each.reason for path, each in held.items()}}
    return None, Description(headline, counts, tables=[quarantine_table(held)], warnings=warnings)
