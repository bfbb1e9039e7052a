"""Releases the slices that Headrace labelled and no live run owns."""

from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.errors import HeadraceError, SettingsError, TransientError
from headrace.meter import Meter
from headrace.parallel import map_in_threads
from headrace.run_folder import RunFolder
from tpu_jobs.launchers import LAUNCHERS
from tpu_jobs.launchers.cloud.launcher import CloudLauncher, delete_and_wait
from tpu_jobs.launchers.cloud.slices import LabelledSlice, Launch, Provisioner, grace_seconds
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import placement_of

_SECONDS_TO_DELETE = 180  # a guess


class SweepResult(NamedTuple):
    slices: list[LabelledSlice]
    warnings: list[str]
    errors: list[str]


def _why_stray(found: LabelledSlice) -> str | None:
    job = JobFolder(found.job)
    launch = Launch.load_if_present(job.launch)
    if not launch or not storage.stat(job.spec):
        return "its run folder is gone"
    if launch.name != found.name:
        return "its job has another slice"
    if storage.stat(job.outcome):
        return "its job has ended"
    options = placement_of(job).cloud
    if job.seconds_unwatched() > options.unwatched_seconds + grace_seconds(options):
        return "no flow watches its job"
    return None


def _job_that_asked_for(name: str, config: RunConfig) -> str:
    token = name.split("-")[1].encode()
    for base in (config.output.base_output_directory, f"{config.cache_dir}/scoring-jobs"):
        for run in storage.list_folder(base).folders:
            for job in JobFolder.all_of(RunFolder(f"{base}/{run}")):
                if token in storage.read_from(job.launch, 0):
                    return job.path
    raise HeadraceError(
        f"The service does not say which job it serves, and no run in {config.output.base_output_directory} asked "
        "for it. Sweep with its base_output_directory, or delete it by hand."
    )


def _left(found: LabelledSlice, error: HeadraceError) -> str:
    return f"{found.name} in {found.zone} is left as it is. {error}"


def _judge(found: LabelledSlice, config: RunConfig) -> LabelledSlice | str:
    """A slice whose folder cannot be read is kept: it may be a live run of somebody else's."""
    try:
        found = found._replace(job=found.job or _job_that_asked_for(found.name, config))
        why = _why_stray(found)
    except HeadraceError as error:
        return _left(found, error)
    return found._replace(stray=bool(why), reason=why or "its run is live")


def _release_strays(provisioners: list[Provisioner], judged: list[LabelledSlice | str]) -> list[LabelledSlice | str]:
    strays = sum(isinstance(each, LabelledSlice) and each.stray for each in judged)
    # All are deleted at once, and the service says nothing of how far it is.
    meter = Meter("releasing", strays, "slices", strays / _SECONDS_TO_DELETE)

    def release(provisioner: Provisioner, found: LabelledSlice | str) -> LabelledSlice | str:
        if isinstance(found, LabelledSlice) and found.stray:
            try:
                delete_and_wait(provisioner, found.name, found.zone)
            except HeadraceError as error:
                return _left(found, error)
            meter.add(1)
        return found

    return map_in_threads(lambda each: release(*each), [*zip(provisioners, judged, strict=True)])


def launchers_to_search(config: RunConfig) -> dict[str, CloudLauncher]:
    """Each whose place the settings name. A cluster is searched only if the settings would run a job there."""
    settings, found = config.flat(), {}
    for name, kind in LAUNCHERS.items():
        if issubclass(kind, CloudLauncher):
            is_named = kind.place_settings and all(settings[key] for key in kind.place_settings)
            if is_named or (not kind.place_settings and name == config.compute.launcher):
                found[name] = kind(config.replace(launcher=name))
    return found


def sweep(config: RunConfig, dry_run: bool = False) -> SweepResult:
    labelled, refusals, outages = [], {}, []
    launchers = launchers_to_search(config)
    if not launchers:
        raise SettingsError(
            "Say where to look: headrace sweep project=my-project zones=us-east5-a,us-east5-b, "
            "or launcher=kubernetes, or launcher=slurm"
        )
    for launcher, searched in launchers.items():
        provisioner = searched.provisioner
        for zone in searched.zones():
            try:
                labelled += [(provisioner, found) for found in provisioner.list_slices(zone)]
            except TransientError as error:
                outages.append(f"{launcher} in {zone} was not searched. {error}")
            except HeadraceError as error:
                refusals[launcher, zone] = f"{launcher} in {zone} was not searched. {error}"
    results = map_in_threads(lambda each: _judge(each[1], config), labelled)
    if not dry_run:
        results = _release_strays([provisioner for provisioner, _ in labelled], results)
    # A project often has only one of the two APIs enabled.
    in_vain = {zone for _, zone in refusals if all((each, zone) in refusals for each in launchers)}
    needed = [
        text for (launcher, zone), text in refusals.items() if launcher == config.compute.launcher or zone in in_vain
    ]
    errors = needed + outages + [result for result in results if isinstance(result, str)]
    warnings = [text for text in refusals.values() if text not in needed]
    return SweepResult([result for result in results if isinstance(result, LabelledSlice)], warnings, errors)
