"""What somebody should be told about a model, in plain words."""

import re
from collections.abc import Collection
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import counted
from headrace.registry import Quarantined, Records, Registry
from headrace.schema import fingerprint
from tasks.reports.summary import RunSummary

_LISTED_SHARDS = 10
_LONGEST_ERROR = 1500
LASTING = "lasting:"  # how the key of a state starts that may hold for many nights


class Alert(NamedTuple):
    keys: tuple[str, ...]  # of the events that it tells of
    subject: str
    body: str


def _history_line(config: RunConfig) -> str:
    return f"The model's history: {storage.link_to(Registry.of(config.output).history)}"


def of_failure(config: RunConfig, error: str, is_retraining: bool, run_dir: str = "") -> Alert:
    """Somebody has started any other run, so each of its failures is news."""
    model = config.output.model_name
    lines = [f"A run of the model {model} failed. {error[:_LONGEST_ERROR]}"]
    if run_dir:
        lines.append(f"Its report: {storage.link_to(f'{run_dir}/report.html')}")
    # The same failure on another night names another folder.
    on_any_night = re.sub(rf"{re.escape(run_dir)}(/jobs/\d+)?", "", error) if run_dir else error
    keys = (f"{LASTING}failed:{fingerprint(on_any_night)}",) if is_retraining else ()
    return Alert(keys, f"Headrace: a run of {model} failed", "\n".join(lines))


def of_undecided(config: RunConfig, summary: RunSummary) -> Alert:
    model = config.output.model_name
    news = f"The candidate {summary.run_name} of the model {model} was trained but is not promoted: {summary.reason}."
    body = f"{news}\n{_history_line(config)}"
    return Alert((f"{LASTING}undecided",), f"Headrace: a candidate for {model} is undecided", body)


def of_pruning(config: RunConfig, problem: str) -> Alert:
    model = config.output.model_name
    body = f"{problem}\n{_history_line(config)}"
    return Alert((f"{LASTING}pruning",), f"Headrace: old runs of {model} cannot be removed", body)


def of_publishing(config: RunConfig, problem: str) -> Alert:
    body = f"{problem}\n{_history_line(config)}"
    return Alert(
        (f"{LASTING}publishing",), f"Headrace: the champion of {config.output.model_name} is not published", body
    )


def _key(shard: Quarantined) -> str:
    return f"quarantined:{fingerprint(shard.path, shard.since)}"


def _shard_lines(config: RunConfig, shards: list[Quarantined]) -> list[str]:
    lines = [f"{each.path} is in quarantine: {each.reason}." for each in shards[:_LISTED_SHARDS]]
    if len(shards) > len(lines):
        lines.append(f"So are {len(shards) - len(lines):,} more.")
    if shards:
        lines.append(
            "Later nights leave it out, until its content changes or `headrace quarantine --release` frees it."
        )
    return [*lines, _history_line(config)]


def of_registry(config: RunConfig, records: Records, told: Collection[str]) -> list[Alert]:
    """From what is stored, so that an alert which a kill or an outage has prevented goes out with the next run."""
    model = config.output.model_name
    alerts = []
    shards = [each for each in records.quarantined.values() if each.cause != "by_hand" and _key(each) not in told]
    for each in records.candidates:
        if each.decision != "rejected" or not each.lineage.settings.get("alert_block") or f"rejected:{each.id}" in told:
            continue
        blamed = [shard for shard in shards if (shard.cause, shard.run_name) == ("rejected", each.run_name)]
        shards = [shard for shard in shards if shard not in blamed]
        stays = f"{records.champion.run_name} stays the champion." if records.champion else "There is no champion yet."
        lines = [f"The candidate {each.run_name} of the model {model} was rejected: {each.reason}. {stays}"]
        lines += _shard_lines(config, blamed)
        keys = (f"rejected:{each.id}", *map(_key, blamed))
        alerts.append(Alert(keys, f"Headrace: a candidate for {model} was rejected", "\n".join(lines)))
    if shards:
        subject = f"Headrace: {model} has put {counted(len(shards), 'shard')} into quarantine"
        alerts.append(Alert(tuple(map(_key, shards)), subject, "\n".join(_shard_lines(config, shards))))
    return alerts
