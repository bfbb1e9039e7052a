"""Stage: fix what a retraining run starts from, and what it is judged on."""

import math

from configs.run_config import RunConfig
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import Manifest
from headrace.errors import counted
from headrace.registry import Records
from tasks.reports.description import Description
from tasks.retraining.gate_scores import can_be_scored
from tasks.retraining.plan import NightPlan, Selection, plan_if_begun
from tasks.retraining.seen import unseen_texts
from tasks.runners.stage import current_runner, stage

# The length and the learning rate of a night that continues the champion on new documents.


# The optimizer's state is kept, so the warm-up can be short. A night has to end no worse than it began on every set,
# which takes a long cooldown.
_WARMUP_SHARE, _COOLDOWN_SHARE = 0.05, 0.6
# A shorter night cannot settle again after steps at the full rate, and would end worse than it began.
_BATCHES_FOR_THE_FULL_RATE = 50


def for_continuing(config: RunConfig, selection: Selection) -> RunConfig:
    options, batches = config.training, selection.batches or math.inf
    config = config.replace(
        learning_rate=options.peak_rate * min(batches / _BATCHES_FOR_THE_FULL_RATE, 1),
        lr_schedule_type="wsd",
        learning_rate_schedule_steps=None,
        warmup_steps_fraction=_WARMUP_SHARE,
        min_warmup_steps=0,
        wsd_decay_steps_fraction=_COOLDOWN_SHARE,
        learning_rate_final_fraction=0.0,
    )
    if options.steps and selection.leaves_some_out:  # nothing is repeated while other documents wait
        return config.replace(num_epoch=1)
    return config


_DOCUMENTS_TO_DECIDE = 200  # on fewer, a candidate that is no worse often cannot show it


def _is_too_small(gate: Gate, records: Records) -> bool:
    last = records.candidates[-1]
    could_not_decide = last.decision == "undecided" and last.score_on(gate) is not None
    return gate.documents < _DOCUMENTS_TO_DECIDE or could_not_decide


def _gates(config: RunConfig, manifest: Manifest) -> tuple[dict[str, Gate], list[str]]:
    """The pinned sets, grown if they are too small, and one for each evaluation set whose name is new; and warnings."""
    registry, records, warnings = config.registry, config.registry.read(), list[str]()
    if not manifest.train.is_plain_text:
        return {}, []

    def draw(name: str) -> Gate | None:
        def unseen(texts: list[bytes]) -> list[bytes]:
            """On what it has trained on, the champion would set a score that no honest candidate can match."""
            left = unseen_texts(registry, records.champion, texts) if records.champion else texts
            if seen := len(texts) - len(left):
                trained_on = f"The champion has trained on {counted(seen, 'document')} of the set {name}"
                warnings.append(f"{trained_on}, which the gate leaves out.")
            return left

        pinned = records.gates.get(name)
        return Gate.draw(manifest, config.retraining.gate_documents, registry.folder, name, unseen, pinned)

    gates = dict(records.gates)
    if gates and records.champion and not can_be_scored(config, records.champion):
        return gates, []
    for name in manifest.eval_sets:
        if (name not in gates or _is_too_small(gates[name], records)) and (gate := draw(name)):
            gates[name] = gate
    return gates, warnings


def _describe(config: RunConfig, plan: NightPlan, warnings: list[str]) -> Description:
    parent, documents = (
        plan.parent or config.model.load_parameters_path,
        sum(each.documents for each in plan.gates.values()),
    )
    if not plan.gates:
        warnings.append(
            "There is no held-out text to score the model on, so it will not be promoted, "
            "and its documents wait for the next delivery."
        )
    gate = f"{counted(documents, 'document')} in {counted(len(plan.gates), 'gate set')}"
    headline = f"from {parent or 'new weights'}, with {gate}"
    counts = {"parent": parent, "gate_documents": documents, "gate_sets": [*plan.gates]}
    return Description(headline, counts, warnings=warnings)


@stage("start")
def choose_start(config: RunConfig, manifest: Manifest) -> tuple[NightPlan, Description]:
    warnings: list[str] = []
    if not (plan := plan_if_begun(config.run_folder)):
        champion, (gates, warnings) = config.registry.read().champion, _gates(config, manifest)
        parent = config.registry.checkpoint(champion) if champion and not config.retraining.from_scratch else ""
        plan = NightPlan(parent=parent, gate=next(iter(gates.values()), None), gate_sets=gates)
    return plan, _describe(config, plan, warnings)


def as_planned(config: RunConfig, plan: NightPlan) -> RunConfig:
    """The settings that the night trains with, which the runner reports from now on."""
    if plan.parent:
        config = config.replace(
            load_parameters_path=plan.parent, tokenizer_path="", tokenizer_type=None, vocab_size=None
        )
    if plan.selection and plan.is_on_new_data:
        config = for_continuing(config, plan.selection)
    current_runner().config = config
    return config
