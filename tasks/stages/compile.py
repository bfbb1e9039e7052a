"""Stage: compile the step for the job's TPUs or GPUs before anything is spent on them, and choose its plan."""

import importlib.metadata

from configs.run_config import RunConfig, setting_names
from headrace.cache import Cache
from headrace.errors import HeadraceError, SettingsError
from headrace.schema import Role
from tasks.reports.description import Description
from tasks.runners.stage import stage
from tasks.starting import starting_point
from tpu_jobs.accelerators import Slice
from tpu_jobs.bundle import code_version
from tpu_jobs.compiling.choosing import Candidates, compile_for_slice
from tpu_jobs.compiling.compilers import compiler_version, missing_compiler
from tpu_jobs.huggingface.sources import open_run
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.progress import Plan
from tpu_jobs.step_plan import ChosenPlan, StepPlan, Verdict

_COUNTS = {"fits", "bytes_per_device", "estimated_cycles", "collective_bytes", "plan"}


def _plan_to_keep(config: RunConfig, target: Slice) -> ChosenPlan | None:
    """A resumed run's, whatever another release or compiler would choose now."""
    earlier = starting_point.record_to_resume(config)
    if not earlier or not starting_point.has_settings(earlier, config, setting_names(Role.COMPILED)):
        return None
    kept = earlier.chosen_plan
    # No setting names attached GPUs, so they may be others by now.
    is_for_others = kept and (kept.device_kind, kept.devices) != (target.device.jax_kind, target.chips)
    return None if target.has_gpus and is_for_others else kept


def _with_stored_batch(config: RunConfig) -> RunConfig:
    """A resumed run or a branch keeps its batch, whatever `per_device_batch_size` comes to on this slice."""
    if starting_point.record_to_resume(config):
        folder = config.run_folder
    elif config.model.load_full_state_path:
        folder = open_run(config.model.load_full_state_path).folder
    else:
        return config
    plan = Plan.load_if_present(folder.plan)
    return config.replace(global_batch_size=plan.global_batch_size, per_device_batch_size=None) if plan else config


def _unchecked(config: RunConfig, target: Slice, kept: ChosenPlan | None) -> Description:
    warning = f"Whether the model fits {target.name} is not checked."
    if config.model.remat_policy == "auto" and not kept:
        warning += f" remat_policy=auto falls back to the safe plan: {StepPlan.as_set(config)}."
    return Description("not checked", {}, warnings=[f"{warning} {missing_compiler(target)}"])


def _by_rough_sizes(config: RunConfig, shape: Architecture, target: Slice) -> ChosenPlan | None:
    if not config.model.chooses_its_plan(on_gpus=True):
        return None
    plan = Candidates(config, shape, target).likely_to_fit()
    return ChosenPlan(plan=plan, device_kind=target.device.jax_kind, devices=target.chips)


def _verdict(config: RunConfig, shape: Architecture, target: Slice, kept: ChosenPlan | None) -> tuple[Verdict, bool]:
    """And whether the cache had it."""
    versions = code_version(), importlib.metadata.version("jax"), compiler_version(target)
    devices = target.name, target.device.jax_kind, target.device.usable_bytes
    entry = Cache(config.cache_dir).entry("fit", 2, versions, devices, shape, config.settings_with(Role.COMPILED))
    cached = entry.load(Verdict)
    if cached and (not kept or cached.plan == kept.plan):
        return cached, True
    verdict, _, is_settled = compile_for_slice(config, shape, kept.plan if kept else None, target)
    if is_settled and not kept:
        entry.save(verdict)
    return verdict, False


@stage("compile", lambda found: found[0].require_fits() if found[0] else None)
def compile_step(config: RunConfig, target: Slice) -> tuple[tuple[Verdict | None, ChosenPlan | None], Description]:
    """The plan is there only for `remat_policy=auto`, and where the default flags had to be left out."""
    kept = _plan_to_keep(config, target)
    if not compiler_version(target):
        return (None, kept), _unchecked(config, target, kept)
    shape = starting_point.architecture(config)
    config = _with_stored_batch(config)
    try:
        verdict, is_cached = _verdict(config, shape, target, kept)
    except HeadraceError as error:
        if not target.has_gpus or isinstance(error, SettingsError):
            raise
        # Nothing is rented, and the job compiles with the card itself, which may well work.
        warning = f"Whether the model fits {target.name} is not checked. {error}"
        chosen = kept or _by_rough_sizes(config, shape, target)
        return (None, chosen), Description("not checked", {}, warnings=[warning])
    is_chosen = config.model.chooses_its_plan(target.has_gpus) or not verdict.default_flags
    chosen = verdict.as_chosen() if is_chosen else None
    headline = str(verdict).rstrip(".") + (f", with {chosen.plan}" if chosen else "")
    return (verdict, chosen), Description(headline, verdict.model_dump(mode="json", include=_COUNTS), is_cached)
