"""Stage: score the champion on the gate sets that it has no scores for, as on one that has just joined."""

from collections.abc import Mapping

from configs.run_config import RunConfig
from headrace.datasets.gate import Gate
from headrace.errors import listed
from headrace.stores.candidates import Candidate
from tasks.reports.description import Description, Table
from tasks.retraining import gate_scores
from tasks.runners.stage import stage


@stage("gate")
def _score_champion(
    config: RunConfig, champion: Candidate, gates: Mapping[str, Gate], missing: Mapping[str, Gate]
) -> tuple[None, Description]:
    scored = gate_scores.score_champion(config, champion, gates, missing)
    rows = [(name, gate.documents, f"{scored.score_on(gate):.4f}") for name, gate in missing.items()]
    headline = f"the champion {champion.run_name} is scored on {listed([*missing])}"
    return None, Description(
        headline, {"sets": [*missing]}, tables=[Table(("Set", "Documents", "Bits per byte"), rows)]
    )


def complete_champion(config: RunConfig, gates: Mapping[str, Gate]) -> None:
    """Most nights there is nothing to do, and then no stage."""
    if (champion := config.registry.read().champion) and (missing := gate_scores.unscored(config, champion, gates)):
        _score_champion(config, champion, gates, missing)
