"""Releases the slices that Headrace labelled and no live run owns."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError, SettingsError, TransientError
from headrace.parallel import map_in_threads
from tpu_jobs.launchers.cloud.launch import Launch
from tpu_jobs.launchers.cloud.launcher import PROVISIONERS, delete_and_wait
from tpu_jobs.launchers.cloud.order import grace_seconds
from tpu_jobs.launchers.cloud.provisioner import Owned, Provisioner
from tpu_jobs.records import lease
from tpu_jobs.records.job_folder import JobFolder
from tpu_jobs.records.spec import placement_of


class Verdict(NamedTuple):
    name: str
    zone: str
    job: str
    stray: bool
    reason: str


class Swept(NamedTuple):
    verdicts: list[Verdict]
    warnings: list[str]
    errors: list[str]
    dry_run: bool


def _why_stray(owned: Owned) -> str | None:
    job = JobFolder(owned.job)
    launch = Launch.load_if_present(job.launch)
    if not launch or not storage.stat(job.spec):
        return "its run folder is gone"
    if launch.name != owned.name:
        return "its job has another slice"
    if storage.stat(job.outcome):
        return "its job has ended"
    options = placement_of(job).cloud
    if lease.seconds_unwatched(job) > options.unwatched_seconds + grace_seconds(options):
        return "no flow watches its job"
    return None


def _sweep_one(provisioner: Provisioner, owned: Owned, dry_run: bool) -> Verdict | str:
    """A slice whose folder cannot be read is kept: it may be a live run of somebody else's."""
    try:
        why = _why_stray(owned)
        if why and not dry_run:
            delete_and_wait(provisioner, owned.name, owned.zone)
    except HeadraceError as error:
        return f"{owned.name} in {owned.zone} is left as it is. {error}"
    return Verdict(*owned, bool(why), why or "its run is live")


def sweep(config: RunConfig, dry_run: bool = False) -> Swept:
    if not config.cloud.project or not config.cloud.zones:
        raise SettingsError("Say where to look: headrace sweep project=my-project zones=us-east5-a,us-east5-b")
    found, refusals, outages = [], {}, []
    for launcher, connect in PROVISIONERS.items():
        provisioner = connect(config.cloud.project)
        for zone in config.cloud.zones:
            try:
                found += [(provisioner, owned) for owned in provisioner.owned(zone)]
            except TransientError as error:
                outages.append(f"{launcher} in {zone} was not searched. {error}")
            except HeadraceError as error:
                refusals[launcher, zone] = f"{launcher} in {zone} was not searched. {error}"
    results = map_in_threads(lambda each: _sweep_one(*each, dry_run), found)
    # A project often has only one of the two APIs enabled.
    needed = [
        text
        for (launcher, zone), text in refusals.items()
        if launcher == config.compute.launcher or sum(zone == other for _, other in refusals) == len(PROVISIONERS)
    ]
    return Swept(
        [result for result in results if isinstance(result, Verdict)],
        [text for text in refusals.values() if text not in needed],
        needed + outages + [result for result in results if isinstance(result, str)],
        dry_run,
    )
