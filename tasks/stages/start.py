"""Stage: fix what a retraining run starts from, and what it is judged on."""

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import Manifest
from headrace.errors import counted, listed
from headrace.tokenizers.loading import load_tokenizer
from tasks.reports.description import Description
from tasks.retraining.plan import NightPlan, plan_if_begun
from tasks.retraining.schedule import for_continuing
from tasks.runners.stage import current_runner, stage
from tpu_jobs.exchange.sources import open_run


def _overruled(config: RunConfig, parent: str) -> list[str]:
    record, settings = open_run(parent).record, config.flat()
    shape = record.architecture.model_dump()
    changed = [key for key, value in shape.items() if settings.get(key) not in (None, value, record.settings.get(key))]
    given = config.tokenizer.tokenizer_path
    if given and storage.stat(given) and load_tokenizer(given).fingerprint != record.tokenizer_fingerprint:
        changed.append("tokenizer_path")
    return changed


def _gates(config: RunConfig, manifest: Manifest) -> dict[str, Gate]:
    """The pinned sets, and one for each evaluation set whose name is new."""
    registry, count = config.registry, config.retraining.gate_documents
    if not manifest.train.columns.are_one_text:
        return {}
    pinned = registry.read().gates
    drawn = {
        name: Gate.draw(manifest, count, registry.folder, name) for name in manifest.eval_sets if name not in pinned
    }
    return pinned | {name: gate for name, gate in drawn.items() if gate}


def _describe(config: RunConfig, plan: NightPlan) -> Description:
    parent, documents = (
        plan.parent or config.model.load_parameters_path,
        sum(each.documents for each in plan.gates.values()),
    )
    warnings = []
    if not plan.gates:
        warnings.append("There is no held-out text to score the model on, so it will not be promoted.")
    if overruled := _overruled(config, plan.parent) if plan.parent else []:
        warnings.append(f"The promoted model keeps its own {listed(overruled)}. To change it, set from_scratch=true.")
    gate = f"{counted(documents, 'document')} in {counted(len(plan.gates), 'gate set')}"
    headline = f"from {parent or 'new weights'}, with {gate}"
    counts = {"parent": parent, "gate_documents": documents, "gate_sets": [*plan.gates]}
    return Description(headline, counts, warnings=warnings)


@stage("start")
def choose_start(config: RunConfig, manifest: Manifest) -> tuple[NightPlan, Description]:
    if not (plan := plan_if_begun(config.run_folder)):
        champion, gates = config.registry.read().champion, _gates(config, manifest)
        parent = config.registry.checkpoint(champion) if champion and not config.retraining.from_scratch else ""
        plan = NightPlan(parent=parent, gate=next(iter(gates.values()), None), gate_sets=gates)
    return plan, _describe(config, plan)


def as_planned(config: RunConfig, plan: NightPlan) -> RunConfig:
    """The settings that the night trains with, which the runner reports from now on."""
    if plan.parent:
        config = config.replace(
            load_parameters_path=plan.parent, tokenizer_path="", tokenizer_type=None, vocab_size=None
        )
    if plan.selection and plan.selection.trained_on == "new":
        config = for_continuing(config)
    current_runner().config = config
    return config
