"""Makes the name of a flow run, as typed in Prefect's form, the name of a run's folder."""

import itertools
import re

from configs.run_config import RunConfig, setting_names
from headrace import storage
from headrace.schema import Role, Stored, fingerprint
from tasks.reports.summary import RunSummary
from tasks.starting.defaults import filled, with_defaults
from tasks.starting.starting_point import has_settings
from tpu_jobs.run_record import RunRecord

_LONGEST_BYTES = 160


class _Claim(Stored):
    flow_run_ids: tuple[str, ...]
    settings: str  # a fingerprint, for the time before the run has a record


def _as_folder_name(typed: str) -> str:
    name = re.sub(r"[/\\#?*\[\]\x00-\x1f]+", "-", typed).encode()[:_LONGEST_BYTES].decode(errors="ignore")
    return name.strip().strip(". -") or "run"


def _is_unfinished_twin(config: RunConfig, earlier: _Claim | None, claim: _Claim) -> bool:
    summary = RunSummary.load_if_present(config.run_folder.summary)
    if summary and summary.status in ("completed", "skipped"):
        return False
    record = RunRecord.load_if_present(config.run_folder.record)
    if record:  # which has its defaults filled in
        return has_settings(record, filled(with_defaults(config), record.defaults), setting_names(Role.TRAINED_MODEL))
    # One that ended before it trained has nothing to resume, and keeps its report.
    return bool(earlier and earlier.settings == claim.settings and not summary)


def _takes(config: RunConfig, claim: _Claim, may_resume: bool) -> bool:
    folder = config.run_folder
    if storage.stat(folder.path):  # a file
        return False
    if not any(storage.list_folder(folder.path)):
        storage.create(folder.claim, claim.model_dump_json().encode())  # of two at once, one wins
    earlier = _Claim.load_if_present(folder.claim)
    if earlier and claim.flow_run_ids[0] in earlier.flow_run_ids:  # it is resumed or retried
        return True
    if not may_resume or not _is_unfinished_twin(config, earlier, claim):
        return False
    earlier_ids = earlier.flow_run_ids if earlier else ()
    claim.replace(flow_run_ids=earlier_ids + claim.flow_run_ids).save(folder.claim)
    return True


def claim_name(config: RunConfig, typed: str, flow_run_id: str, may_resume: bool = True) -> str:
    """An unfinished run of that name and these settings is resumed. Beside any other, the name gets a number."""
    claim = _Claim(flow_run_ids=(flow_run_id,), settings=fingerprint(config.settings_with(Role.TRAINED_MODEL)))
    name = _as_folder_name(typed)
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(each for each in names if _takes(config.replace(run_name=each), claim, may_resume))
