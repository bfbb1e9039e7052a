"""Stage: how the training data differs from that of the last finished retraining run."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace.datasets.blocks import block_sources
from headrace.stores.registry import Candidate
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport, measure
from headrace.validation.report import ValidationReport
from tasks.reports.description import Description, Table
from tasks.runners.stage import stage

_PREVIEW_CHARS = 300_000
# Each figure's label, and the change that earns a warning. More data is expected; less is not.
_FIGURES = {
    "bytes": ("Bytes", -0.1, float("inf")),
    "documents": ("Documents", -0.1, float("inf")),
    "median_length": ("Median length", -0.25, 0.25),
    "p99_length": ("99th percentile of length", -0.5, 1.0),
    "bytes_per_token": ("Bytes a token", -0.1, 0.1),
}


class Drift(NamedTuple):
    profile: dict[str, float]
    last: Candidate | None


def _shown(value: float | None) -> str:
    return "" if value is None else f"{value:,.3f}".rstrip("0").rstrip(".")


def _describe(drift: Drift) -> Description:
    before = drift.last.data_profile if drift.last else {}
    changes = {name: value / before[name] - 1 for name, value in drift.profile.items() if name in before}
    rows = [
        (_FIGURES[name][0], _shown(before.get(name)), _shown(value), f"{changes[name]:+.1%}" if name in changes else "")
        for name, value in drift.profile.items()
    ]
    warnings = [
        f"{_FIGURES[name][0]}: {change:+.0%} since the last run."
        for name, change in changes.items()
        if not _FIGURES[name][1] <= change <= _FIGURES[name][2]
    ]
    return Description(
        f"{changes.get('bytes', 0):+.1%} of data since {drift.last.run_name}" if drift.last else "no earlier run",
        drift.profile | {f"{name}_change": change for name, change in changes.items()},
        tables=[Table(("", "Last run", "Now", "Change"), rows)],
        warnings=warnings,
    )


@stage("drift", _describe)
def measure_drift(config: RunConfig, checked: ValidationReport, tokenizer: TokenizerReport | None) -> Drift:
    train, lengths = checked.manifest.train, checked.statistics["train"]
    profile = {"bytes": train.data_bytes, "documents": train.records, "median_length": lengths.median}
    figures: dict[str, float | None] = {**profile, "p99_length": lengths.p99}
    if tokenizer and not train.columns.token_ids:
        sources = block_sources(train, skip_damage=True)
        texts = [text for source in sources for text in source.preview(_PREVIEW_CHARS // len(sources))]
        figures["bytes_per_token"] = measure(load_tokenizer(tokenizer.path), texts)["bytes_per_token"]
    earlier = [each for each in config.registry.read().candidates if each.data_profile]
    return Drift({name: value for name, value in figures.items() if value}, earlier[-1] if earlier else None)
