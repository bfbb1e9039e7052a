"""Stage: how the training data differs from the champion's."""

from headrace.datasets.blocks import preview
from headrace.registry import Candidate
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import measure
from headrace.validation.report import ValidationReport
from tasks.reports.description import Description, Table
from tasks.runners.stage import stage
from tasks.starting.starting_point import PreparedData

Profile = dict[str, float]

_PREVIEW_CHARS = 300_000
# Each figure's label, and the change that earns a warning. More data is expected; less is not.
_FIGURES = {
    "bytes": ("Bytes", -0.1, float("inf")),
    "documents": ("Documents", -0.1, float("inf")),
    "median_length": ("Median length", -0.25, 0.25),
    "p99_length": ("99th percentile of length", -0.5, 1.0),
    "bytes_per_token": ("Bytes a token", -0.1, 0.1),
}


def _shown(value: float | None) -> str:
    return "" if value is None else f"{value:,.3f}".rstrip("0").rstrip(".")


def _describe(profile: Profile, last: Candidate | None) -> Description:
    before = last.data_profile if last else {}
    changes = {name: value / before[name] - 1 for name, value in profile.items() if name in before}
    rows = [
        (_FIGURES[name][0], _shown(before.get(name)), _shown(value), f"{changes[name]:+.1%}" if name in changes else "")
        for name, value in profile.items()
    ]
    warnings = [
        f"{_FIGURES[name][0]}: {change:+.0%} since the champion."
        for name, change in changes.items()
        if not _FIGURES[name][1] <= change <= _FIGURES[name][2]
    ]
    return Description(
        f"{changes.get('bytes', 0):+.1%} of data since {last.run_name}" if last else "no champion to compare with",
        profile | {f"{name}_change": change for name, change in changes.items()},
        tables=[Table(("", "Champion", "Now", "Change"), rows)],
        warnings=warnings,
    )


@stage("drift")
def measure_drift(
    checked: ValidationReport, data: PreparedData, champion: Candidate | None
) -> tuple[Profile, Description]:
    train = checked.manifest.train
    lengths = checked.statistics["train"]
    sizes = {"bytes": train.data_bytes, "documents": train.records}
    figures: dict[str, float | None] = {**sizes, "median_length": lengths.median, "p99_length": lengths.p99}
    if data.tokenizer and not train.columns.token_ids:
        texts = preview(train, _PREVIEW_CHARS, skip_damage=True)
        figures["bytes_per_token"] = measure(load_tokenizer(data.tokenizer.path), texts)["bytes_per_token"]
    profile = {name: value for name, value in figures.items() if value}
    return profile, _describe(profile, champion if champion and champion.data_profile else None)
