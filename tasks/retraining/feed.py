"""Whether the feed is still alive, how many of its documents wait, and whether the model is stuck."""

import datetime
import time
from collections.abc import Iterable

from headrace import storage
from headrace.datasets.manifest import Manifest
from headrace.errors import DataError, counted
from headrace.parallel import map_in_threads
from headrace.registry import Backlog, Candidate, Records, SmallDelivery
from headrace.schema import fingerprint
from headrace.storage import File
from tasks.retraining.night import Night


def _written_at(files: list[File]) -> float:
    return max(map_in_threads(storage.written_at, files), default=0)


def _met_new_data_at(candidate: Candidate) -> float:
    if candidate.effort and not candidate.effort.new_documents:
        return 0
    return datetime.datetime.fromisoformat(candidate.trained_at or candidate.decided_at).timestamp()


def note_small_delivery(night: Night, digest: str, files: list[File]) -> None:
    """`digest` is of its documents, so that the same few in a file that is written again stay as old."""
    if night.records.waiting.digest != digest:
        waiting = SmallDelivery(digest, _written_at(files))
        night.write(lambda records: records.replace(waiting=waiting))


def require_fresh(night: Night, usable: Manifest) -> None:
    """`usable` is the data outside quarantine. A file that was only touched, or that repeats old documents, is no
    sign of life."""
    hours = night.config.retraining.max_data_age_hours
    if not hours:
        return
    records = night.records
    accepted = (each for each in records.candidates if not each.has_blamed or not records.champion)
    met = max([records.waiting.written_at, *map(_met_new_data_at, accepted)])
    newest = min(met, _written_at([shard.file for shard in usable.train.shards]) or met)
    if time.time() - newest > hours * 3600:
        since = f"since {datetime.datetime.fromtimestamp(newest, datetime.UTC):%Y-%m-%d %H:%M} UTC" if newest else "yet"
        held = " What is in quarantine does not count." if records.quarantined else ""
        raise DataError(
            f"The feed is stale: {usable.train.name} has had no new data {since}, which is longer than "
            f"max_data_age_hours={hours:g}.{held} Check whatever delivers it."
        )


def _backlog_key(records: Records, work: str) -> str:
    return fingerprint(work, records.promotions[-1:], records.quarantine_edits)


def known_backlog(records: Records, work: str) -> int | None:
    """How many documents wait, if a night with this work and this champion has counted them."""
    if not records.backlog:  # nothing has been left to wait yet
        return 0
    return records.backlog.documents if _backlog_key(records, work) in records.backlog.keys else None


def note_backlog(night: Night, documents: int, work: Iterable[str]) -> None:
    backlog = Backlog(documents, tuple(_backlog_key(night.records, each) for each in work))
    night.write(lambda records: records.replace(backlog=backlog))


def why_stuck(night: Night) -> str | None:
    """With the choices."""
    records = night.records
    most = night.config.retraining.max_stalled_nights
    if not most or len(records.stalled) < most:
        return None
    choices = []
    problem = (
        f"The model {night.registry.model_name} is stuck: {counted(len(records.stalled), 'night')} had new data and "
        f"none led to a promotion (max_stalled_nights={most})."
    )
    failed = [each for each in records.candidates if each.run_name in records.stalled]
    if failed:
        last = failed[-1]
        problem += f" The last candidate was {last.decision}: {last.reason}."
        choices += [
            f"If that loss is the price of the new data, accept it: `headrace promote {night.registry.base}/"
            f"{last.run_name}`, or raise promotion_tolerance, task_tolerance or replay_fraction and run with "
            "force_retraining=true.",
            "If the gate is missing or too small to decide, give more held-out text, as by holdout_fraction.",
            "If a delivery is at fault, keep it out: `headrace quarantine --add PATH`. If a setting is, correct it.",
        ]
    if any(each.run_name in records.stalled for each in records.quarantined.values()):
        choices.append("If sound data is in quarantine, free it: `headrace quarantine --release PATH`.")
    choices.append("If the feed has changed for good, start a model with held-out data of it, under a new model_name.")
    return "\n".join([problem, *(f"  {each}" for each in choices)])
