"""Stage: compile the step for the TPU slice, before one is asked for, and choose its plan."""

import importlib.metadata

from configs.run_config import RunConfig, setting_names
from headrace.cache import Cache
from headrace.errors import how_to_install
from headrace.schema import Role
from tasks.reports.description import Description
from tasks.runners.stage import stage
from tasks.starting import starting_point
from tpu_jobs.bundle import code_version
from tpu_jobs.compiling.choosing import compile_for_slice
from tpu_jobs.compiling.libtpu import has_libtpu
from tpu_jobs.huggingface.sources import open_run
from tpu_jobs.progress import Plan
from tpu_jobs.step_plan import ChosenPlan, StepPlan, Verdict

_COUNTS = {"fits", "bytes_per_device", "estimated_cycles", "collective_bytes", "plan"}


def _plan_to_keep(config: RunConfig) -> ChosenPlan | None:
    """A resumed run's, whatever another release or compiler would choose now."""
    earlier = starting_point.record_to_resume(config)
    same = earlier and starting_point.has_settings(earlier, config, setting_names(Role.COMPILED))
    return earlier.chosen_plan if earlier and same else None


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


def _unchecked(config: RunConfig, kept: ChosenPlan | None) -> Description:
    warning = "libtpu is not installed, so whether the model fits the slice is not checked."
    if config.model.remat_policy == "auto" and not kept:
        warning += f" remat_policy=auto falls back to the safe plan: {StepPlan.as_set(config)}."
    return Description("not checked", {}, warnings=[f"{warning} {how_to_install('tpu')}"])


@stage("compile", lambda found: found[0].require_fits() if found[0] else None)
def compile_step(config: RunConfig) -> tuple[tuple[Verdict | None, ChosenPlan | None], Description]:
    """The plan is there only for `remat_policy=auto`, and where the default flags had to be left out."""
    kept = _plan_to_keep(config)
    if not has_libtpu():
        return (None, kept), _unchecked(config, kept)
    shape = starting_point.architecture(config)
    config = _with_stored_batch(config)
    versions = code_version(), importlib.metadata.version("jax"), importlib.metadata.version("libtpu")
    entry = Cache(config.cache_dir).entry("fit", 2, versions, shape, config.settings_with(Role.COMPILED))
    cached = entry.load(Verdict)
    if cached and kept and cached.plan != kept.plan:
        cached = None
    verdict = cached
    if not verdict:
        verdict, _, is_settled = compile_for_slice(config, shape, kept.plan if kept else None)
        if is_settled and not kept:
            entry.save(verdict)
    chosen = verdict.as_chosen() if config.model.remat_policy == "auto" or not verdict.default_flags else None
    headline = str(verdict).rstrip(".") + (f", with {chosen.plan}" if chosen else "")
    return (verdict, chosen), Description(headline, verdict.model_dump(mode="json", include=_COUNTS), bool(cached))
