"""Stage: fix what a night starts from and is judged on. Also the starts that it refuses, and its schedule."""

import math
from collections.abc import Iterator

from configs.run_config import RunConfig, added_settings
from headrace import storage
from headrace.datasets.manifest import Manifest
from headrace.errors import SettingsError, counted, listed
from headrace.registry import BY_HAND, Candidate, Registry
from headrace.run_folder import RunFolder
from headrace.tokenizers.loading import load_to_compare
from tasks.reports.description import Description
from tasks.reports.summary import RunSummary
from tasks.retraining.gate import choose_gate_sets
from tasks.retraining.night import Night, NightPlan, Selection, plan_if_begun
from tasks.retraining.taught import require_nothing_forgotten
from tasks.runners.stage import current_runner, stage
from tasks.starting.defaults import filled
from tasks.starting.recipe import for_one_more_pass
from tpu_jobs.model.architecture import ADAPTER_FIELDS
from tpu_jobs.run_record import Defaults, RunRecord

# The optimizer's state is kept, so the warm-up can be short. A night has to end no worse than it began on every set,
# which takes a long cooldown.
_WARMUP_SHARE = 0.05
_COOLDOWN_SHARE = 0.6
# A shorter night cannot settle again after steps at the full rate, and would end worse than it began.
_BATCHES_FOR_THE_FULL_RATE = 50


class LostRegistryError(SettingsError):
    """Runs say that the model has a champion, and its registry does not."""


def _was_promoted_as(folder: RunFolder, model_name: str) -> bool:
    marks = storage.list_folder(folder.pinned).files
    record = RunRecord.load_if_present(folder.record) if marks else None
    if not record:
        return False
    summary = RunSummary.load_if_present(folder.summary)
    if folder.is_night() and not (summary and summary.promotion):
        return False  # it was cut off between the mark and the registry's entry
    return any((storage.read(mark.path).decode() or record.settings["model_name"]) == model_name for mark in marks)


def _require_no_earlier_champion(registry: Registry) -> None:
    for name in storage.list_folder(registry.base).folders:
        folder = RunFolder(f"{registry.base}/{name}")
        if _was_promoted_as(folder, registry.model_name):
            raise LostRegistryError(
                f"{folder.path} was promoted as the model {registry.model_name}, but {registry.path} is missing or "
                "knows no champion. If the runs were moved, move the hidden folder .registry with them. "
                "To start anew, choose another model_name."
            )


def _changes_to_the_start(config: RunConfig, registry: Registry, line: list[Candidate]) -> Iterator[str]:
    """The settings that a night which continues the champion would ignore, if they differ from its line's."""
    champion, first = line[0], line[-1]
    starts = {each.lineage.parent for each in line}
    starts |= {path for each in line for path in (f"{registry.base}/{each.id}", registry.run_folder(each).path)}
    if config.model.load_parameters_path not in ("", *starts):
        yield "load_parameters_path"
    if not champion.work:  # it was promoted by hand, with whatever shape and tokenizer
        return
    record = RunRecord.load(registry.run_folder(champion).record)
    known = [added_settings() | each.lineage.settings for each in line]
    settings = config.flat()
    for key, value in record.architecture.model_dump(exclude=ADAPTER_FIELDS).items():
        is_recorded = key != "vocab_size" or first.work  # later nights take it from their parent
        if is_recorded and settings.get(key) not in (None, value, *(each.get(key) for each in known)):
            yield key
    given = config.tokenizer.tokenizer_path
    may_differ = given and first.work and (given != known[-1]["tokenizer_path"] or storage.stat(given))
    if may_differ and load_to_compare(given).fingerprint != record.tokenizer_fingerprint:
        yield "tokenizer_path"


def require_retrainable(night: Night) -> None:
    config = night.config
    if not config.training.enable_checkpointing:
        raise SettingsError("Retraining needs enable_checkpointing=true: there would be no model to promote.")
    if config.model.load_full_state_path:
        raise SettingsError("Retraining chooses its own start. Give load_parameters_path, not load_full_state_path.")
    if config.pipeline.dataset_type == "tfds":
        raise SettingsError("Retraining needs dataset_type=grain: tf.data cannot tell which documents it reached.")
    if night.records.is_erasing:
        raise SettingsError("`headrace forget` has not finished with this model. Run it again, and then this night.")
    champion = night.champion
    if night.records.ban and config.model.load_parameters_path and (not champion or config.retraining.from_scratch):
        require_nothing_forgotten(night.registry, config.model.load_parameters_path, "the start")
    if not champion and not night.records.forgettings:
        _require_no_earlier_champion(night.registry)
    elif champion and not config.retraining.from_scratch:
        night.registry.checkpoint(champion)  # which refuses one that is gone
        changed = list(_changes_to_the_start(config, night.registry, night.records.line_of(champion)))
        if changed:
            raise SettingsError(
                f"A night continues the champion {champion.run_name}, so it cannot follow a change of "
                f"{listed(changed)}. Restore that, or run one night with from_scratch=true, which starts from "
                "load_parameters_path, or from new weights if that is unset."
            )


@stage("start")
def choose_start(night: Night, manifest: Manifest) -> tuple[NightPlan, Description]:
    warnings: list[str] = []
    plan = plan_if_begun(night.config.run_folder)  # another command may have begun it since this one took its name
    if not plan:
        gates, warnings = choose_gate_sets(night, manifest)
        champion = None if night.config.retraining.from_scratch else night.champion
        plan = NightPlan(
            parent=night.registry.checkpoint(champion) if champion else "",
            gate_sets=gates,
            keeps_answers=bool(champion and champion.reason != BY_HAND),
        )
    if not plan.gate_sets and not night.config.training.eval_tasks:
        warnings.append(
            "There is no held-out data or task to score the model on, so it will not be promoted, "
            "and its documents wait for the next delivery."
        )
    parent = plan.parent or night.config.model.load_parameters_path
    documents = sum(each.documents for each in plan.gate_sets.values())
    gate = f"{counted(documents, 'document')} in {counted(len(plan.gate_sets), 'gate set')}"
    counts = {"parent": parent, "gate_documents": documents, "gate_sets": list(plan.gate_sets)}
    return plan, Description(f"from {parent or 'new weights'}, with {gate}", counts, warnings=warnings)


def _with_schedule_for(config: RunConfig, selection: Selection) -> RunConfig:
    """The length and the learning rate of a night that continues the champion on new documents."""
    share_of_the_rate = min((selection.batches or math.inf) / _BATCHES_FOR_THE_FULL_RATE, 1)
    config = config.replace(
        learning_rate=config.training.peak_rate * share_of_the_rate,
        lr_schedule_type="wsd",
        learning_rate_schedule_steps=None,
        warmup_steps_fraction=_WARMUP_SHARE,
        min_warmup_steps=0,
        wsd_decay_steps_fraction=_COOLDOWN_SHARE,
        learning_rate_final_fraction=0.0,
    )
    if config.training.steps and selection.leaves_some_out:  # nothing is repeated while other documents wait
        return config.replace(num_epoch=1)
    return config


def as_planned(config: RunConfig, plan: NightPlan, defaults: Defaults | None) -> RunConfig:
    """The settings that the night trains with, which the runner reports from now on."""
    if plan.parent:
        config = config.replace(
            load_parameters_path=plan.parent, tokenizer_path="", tokenizer_type=None, vocab_size=None
        )
    if plan.selection and plan.is_on_new_data:
        config = filled(config, for_one_more_pass(defaults)) if defaults else config
        config = _with_schedule_for(config, plan.selection)
    current_runner().config = config
    return config
