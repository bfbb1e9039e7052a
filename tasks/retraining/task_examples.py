"""Keeps the examples of `eval_tasks` out of training, as the copies of a gate set are."""

import logging

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache
from headrace.curation.gate_copies import GateSets
from headrace.curation.scratch import Workers
from headrace.datasets.gate import Gate
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import DataError, counted
from headrace.formats.interface import Documents
from headrace.schema import Stored
from tasks.reports.description import Description
from tasks.retraining.survey import Surveyor
from tasks.runners.stage import current_runner, stage
from tasks.starting.starting_point import manifest_as_begun
from tpu_jobs.lm_eval.task_files import example_texts, files_key

log = logging.getLogger(__name__)


class _Examples(Stored):
    gate: Gate


def task_examples(config: RunConfig) -> tuple[Split, ...]:
    """As one set of texts, if there are any."""
    names, folder = config.training.eval_tasks, config.training.eval_task_path
    if not names:
        return ()
    entry = Cache(config.cache_dir).entry("surveys", 1, "task examples", names, files_key(folder))
    found = entry.load(_Examples)
    if not found or not storage.stat(found.gate.path(entry.folder)):
        texts = [each.encode(errors="replace") for each in example_texts(names, folder)]
        found = _Examples(gate=Gate.write(Documents([texts], [0] * len(texts), []), entry.folder))
        entry.save(found)
    return (found.gate.split(entry.folder, "of the tasks"),) if found.gate.documents else ()


@stage("decontaminate")
def _withhold(config: RunConfig, manifest: Manifest) -> tuple[Manifest, Description]:
    train, fan_out = manifest.train, current_runner().fan_out("decontaminate", config)
    workers = Workers(Cache(config.cache_dir), fan_out, config.checks.validation_workers)
    gates = GateSets((), "c4" in config.curation.quality_filters, task_examples(config))
    surveyor = Surveyor(gates, manifest.max_bad_fraction is not None, workers)
    surveys = surveyor.survey(train)
    copies = sum(len(each.gate_copies) for each in surveys)
    if copies and copies == sum(each.documents for each in surveys):
        raise DataError("Every training document is an example of a task. Give the task examples that are held out.")
    withheld = tuple(surveyor.hashes_to_withhold(surveys, train).tolist())
    headline = f"{counted(copies, 'document')} left out, as examples of a task"
    description = Description(headline, {"task_copies": copies}, cached=not any(workers.computed.values()))
    return manifest.replace(train=train.replace(withheld=withheld)), description


def without_task_examples(config: RunConfig, manifest: Manifest) -> Manifest:
    """For a plain run. One that has begun keeps what it withheld, and quick validation promises not to read all."""
    if not config.training.eval_tasks or manifest_as_begun(config):
        return manifest
    if manifest.train.kind not in ("text", "conversations") or config.checks.validation != "full":
        log.warning("The data is not searched for the tasks' examples: that needs text or chats, and validation=full.")
        return manifest
    return _withhold(config, manifest)
