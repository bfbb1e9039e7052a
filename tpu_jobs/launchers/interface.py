"""What any way of running a job needs and offers."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

from configs.run_config import RunConfig
from headrace import model_files, storage
from headrace.errors import HeadraceError, SettingsError
from tpu_jobs.accelerators import NODE, Slice, slice_of
from tpu_jobs.huggingface.base_model import base_to_load
from tpu_jobs.local_devices import attached_gpus, attached_tpus
from tpu_jobs.protocol.history import Usage
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import ExitRecord


class Check(NamedTuple):
    """What `headrace doctor` finds out about one thing that a run needs."""

    name: str
    ok: bool | None  # None: it cannot be told, or it is only advice
    detail: str = ""
    fix: str = ""


def checked(name: str, action: Callable[[], object], fix: str = "") -> Check:
    """It misses if the action raises. Without a `fix`, the error names its own."""
    try:
        action()
    except (HeadraceError, OSError) as error:
        return Check(name, False, str(error), fix) if fix else Check(name, False, "", str(error))
    return Check(name, True)


class Status(NamedTuple):
    state: Literal["waiting", "running", "unknown", "ended"]
    detail: str = ""
    exit_record: ExitRecord | None = None  # why it ended, for when the hosts could not say


class DryRun(NamedTuple):
    destination: str
    requests: list[dict[str, Any]]
    scripts: dict[str, str]  # that stand in the requests, by name


class Launcher(abc.ABC):
    """Creating one contacts nothing. It runs one attempt."""

    needed_settings: ClassVar[tuple[str, ...]] = ()
    remote: ClassVar[bool] = False
    """Its hosts are other machines. They can vanish without a word, and a run checks beforehand what they need."""
    reaches: ClassVar[tuple[storage.Backend, ...]] = (storage.DISK, *storage.OBJECT_STORES)
    """The storage that its hosts can use. All that they read has to be there, or on the hub."""
    ships_code: ClassVar[bool] = False
    """Its hosts install the job from a bundle. Else they run in this environment."""
    rents_slice: ClassVar[bool] = False
    """It asks for a `slice`, which is paid for by the chip-hour."""
    _advice_without_report = (
        "Check that their service account may read and write there, and that their network reaches the bucket."
    )

    def __init__(self, config: RunConfig) -> None:
        self._config = config

    @property
    @abc.abstractmethod
    def hosts(self) -> int: ...

    @functools.cached_property
    def slice(self) -> Slice:
        return slice_of(self._config)

    def devices(self) -> Slice:
        """Those that a job would train on."""
        if self.rents_slice:
            return self.slice
        return attached_gpus(self._config) or attached_tpus(self._config) or Slice(NODE, self.hosts, 1)

    def gpu_bytes(self) -> int:
        """The memory of each of the job's cards, or 0 if it is not known to have any."""
        return self.slice.device.memory_bytes if self.rents_slice and self.slice.has_gpus else 0

    @property
    def _places(self) -> str:
        return " or ".join(each.prefix for each in self.reaches)

    def out_of_reach(self, name: str, path: str) -> str | None:
        """What to tell the user if the hosts cannot use this path."""
        if storage.backend_of(path) in self.reaches:
            return None
        launcher = self._config.compute.launcher
        return f"{name} is {path}, which the hosts of launcher={launcher} cannot reach. Put it on {self._places}."

    def dry_run(self) -> DryRun | None:
        """What `submit` would send first, if it sends anything. Raises for settings that cannot be asked for."""
        return None

    def check_access(self) -> None:
        """Raises if the service that it uses would refuse this account."""
        return None

    def check_bucket(self, bucket: str) -> None:
        """Raises if this bucket, like `gs://name`, is set up so that it would refuse the hosts."""
        return None

    def check_model(self) -> None:
        """Raises if the hosts could not read the model that the job starts from."""
        if storage.DISK in self.reaches:  # and so this environment, with its token
            return
        for location in (self._config.model.starting_model, base_to_load(self._config)):
            if location and not model_files.on_hub(location) and (problem := self.out_of_reach("The model", location)):
                raise SettingsError(problem)
        model = hub_model_to_download(self._config)
        if model and model_files.needs_token(model):
            raise SettingsError(
                f"{model} is gated, private or absent on the Hugging Face hub, and a slice's hosts have no HF_TOKEN. "
                f"Get it with `hf download {model} --local-dir FOLDER`, copy that to {self._places}, and name the copy."
            )

    def disk_gb(self) -> float:
        """How much a host may write before it fails."""
        return math.inf

    def diagnose(self) -> list[Check]:
        """What a first run needs, as far as that can be told without starting or renting anything."""
        return []

    @abc.abstractmethod
    def submit(self, job: JobFolder) -> None:
        """Starts the job, unless this attempt is already started."""

    @abc.abstractmethod
    def poll(self, job: JobFolder, fresh: bool = False) -> Status:
        """Starts nothing, unless this launcher has submitted the job. Unless `fresh`, it may be seconds old."""

    def explain(self, job: JobFolder, host: int, record: ExitRecord) -> ExitRecord:
        """What a host's own record means on these machines."""
        return record

    def never_reported(self, job: JobFolder, may_be_chance: bool = False) -> ExitRecord:
        """Unless the hosts of an earlier attempt could write, another slice would fare no better."""
        may_be_chance = may_be_chance or any(each.hosts_have_reported() for each in job.earlier())
        message = f"The slice ran, but its hosts never wrote to {job.path}. {self._advice_without_report}"
        if self.ships_code and self._config.cloud.host_secret:
            message += " They also have to be allowed to read host_secret, and its keys have to be right."
        return ExitRecord(kind="lost" if may_be_chance else "failed", message=message)

    @abc.abstractmethod
    def release(self, job: JobFolder) -> Usage:
        """Ends whatever still runs and gives the machines back. Safe to call again."""


def hub_model_to_download(config: RunConfig) -> str | None:
    """A run that resumes from its own checkpoint needs only a base."""
    is_resumed = config.output.run_name and config.run_folder.checkpoint_steps()
    model = base_to_load(config) or ("" if is_resumed else config.model.starting_model)
    return model if model and model_files.on_hub(model) else None
