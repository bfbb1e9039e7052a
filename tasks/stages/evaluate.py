"""Stage: score a model on named sets and tasks, alone or beside another.

The scores are added to the record of the run whose model it is. Nothing that the record holds is written over.
"""

import contextlib
import itertools
import json
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.datasets.manifest import Manifest, Split
from headrace.errors import SettingsError, counted
from headrace.meter import Meter
from headrace.registry import now
from headrace.schema import Stored
from tasks.evaluation.bootstrap import compare
from tasks.evaluation.scores import ModelScores, SetScores, scores_of
from tasks.reports.description import Description, Table
from tasks.reports.summary import RunSummary, data_names, set_figures
from tasks.reports.training import sets_table
from tasks.runners.stage import stage
from tpu_jobs.huggingface.sources import SavedRun, run_at
from tpu_jobs.lm_eval.task_files import loaded_tasks, own_task_files
from tpu_jobs.protocol.spec import TaskResult

log = logging.getLogger(__name__)

Figures = dict[str, dict[str, Any]]


class AddedScores(Stored):
    """A file of `scores/<steps done>/`."""

    of: str  # the data or the task
    scored_at: str
    figures: dict[str, Any]


def write_documents(scores: SetScores, split: Split, path: str) -> None:
    paths = [shard.file.path for shard in split.shards]
    rows = scores.documents()
    documents = Meter("writing the scores", len(rows), "documents").each(rows.tolist())
    with storage.writing(path) as scratch, open(scratch, "w") as out:
        for shard, offset, tokens, size, bits in documents:
            line = {"file": paths[shard], "offset": offset, "tokens": tokens, "bytes": size, "bits": bits}
            print(json.dumps(line), file=out)


def _are_the_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """The same work in other batches differs by rounding."""
    return all(
        value == other.get(key) or math.isclose(value or 0, other.get(key) or 0, rel_tol=1e-5)
        for key, value in one.items()
    )


class _TrainsAgain(Exception):
    """The run was given more steps meanwhile, so its summary is no longer of this model."""


def _if_final(run: SavedRun, content: bytes | None) -> RunSummary | None:
    summary = RunSummary.parse(content, run.folder.summary) if content else None
    return summary if summary and summary.status == "completed" and summary.steps == run.step else None


def add_result(run: SavedRun, kind: str, name: str, of: str, figures: dict[str, Any]) -> str:
    """Returns its name in the record: `name`, or `name-2` and so on if another result has that.
    `kind` is `evaluations` or `tasks`, as in the summary, which gets the results of the finished model too."""
    final = _if_final(run, storage.read_from(run.folder.summary, 0))
    held = getattr(final, kind) if final else {}
    added = AddedScores(of=of, scored_at=now(), figures=figures).model_dump_json(indent=1).encode()
    for free in itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))):
        path = result_path(run, kind, free, "json")
        if free in held and not _are_the_same(figures, held[free]):
            continue
        if storage.create(path, added) or _are_the_same(figures, AddedScores.load(path).figures):
            break

    def with_result(content: bytes | None) -> bytes:
        summary = _if_final(run, content)
        if not summary:
            raise _TrainsAgain
        results = {**getattr(summary, kind)}
        results.setdefault(free, figures)
        return summary.replace(**{kind: results}).model_dump_json(indent=1).encode()

    if final and free not in held:
        with contextlib.suppress(_TrainsAgain):
            storage.update(run.folder.summary, with_result)  # other commands may be adding theirs
    return free


def result_path(run: SavedRun, kind: str, name: str, suffix: str) -> str:
    return f"{run.folder.scores}/{run.step}/{kind}/{name.replace('/', '_')}.{suffix}"


class Evaluation(NamedTuple):
    sets: Figures
    tasks: Figures
    recorded: dict[str, Figures]  # the same as the summary holds them, under their names in the run's record
    document_scores: dict[str, str]  # each set's file
    cached: bool
    data: dict[str, str]  # what each set is, with a fingerprint of its content
    task_score: float | None


def require_known_tasks(config: RunConfig) -> None:
    """Before anything is spent."""
    options = config.training
    if options.eval_tasks:
        own_task_files(options.eval_task_path)
        with loaded_tasks(options.eval_tasks, options.eval_task_path):
            log.debug("lm-eval has all of the tasks.")


def _kept(config: RunConfig, manifest: Manifest, scores: ModelScores) -> Evaluation:
    sets = {name: set_figures(each.figures) for name, each in scores.sets.items()}
    recorded: dict[str, Figures] = {"evaluations": {}, "tasks": {}}
    data = data_names(manifest)
    files = {name: each.entry.path("documents.jsonl") for name, each in scores.sets.items()}
    run = run_at(config.model.load_parameters_path)
    if run:
        for name, figures in sets.items():
            free = add_result(run, "evaluations", name, data[name], figures)
            recorded["evaluations"][free] = figures
            files[name] = result_path(run, "evaluations", free, "documents.jsonl")
        recorded["tasks"] = {add_result(run, "tasks", name, name, each): each for name, each in scores.tasks.items()}
    for name, path in files.items():
        if not storage.stat(path):
            write_documents(scores.sets[name], manifest.eval_sets[name], path)
    return Evaluation(sets, scores.tasks, recorded, files, scores.cached, data, scores.task_score)


def _beside(evaluation: Evaluation, mine: ModelScores, theirs: ModelScores, manifest: Manifest) -> Evaluation:
    sets = {}
    for name, figures in evaluation.sets.items():
        is_chat = manifest.eval_sets[name].kind == "conversations"
        found = compare(mine.sets[name].documents(), theirs.sets[name].documents(), only_shared=is_chat)
        against = {"against": set_figures(theirs.sets[name].figures)}
        sets[name] = figures | against | (found._asdict() if found else {"difference": None, "interval": None})
    tasks = {name: metrics | {"against": theirs.tasks[name]} for name, metrics in evaluation.tasks.items()}
    return evaluation._replace(sets=sets, tasks=tasks, cached=mine.cached and theirs.cached)


def _models_table(sets: Figures, mine: str, theirs: str) -> Table:
    rows = [
        (name, f"{each['loss']:.4f}", each["bits_per_byte"] and f"{each['bits_per_byte']:.4f}", model)
        for name, figures in sets.items()
        for model, each in ((mine, figures), (theirs, figures["against"]))
    ]
    return Table(("Set", "Loss", "Bits per byte", "Model"), rows)


def _tasks_table(tasks: Figures, mine: str, theirs: str) -> Table:
    rows = [
        (task, metric, f"{side[metric]:.4f}", model)
        for task, figures in tasks.items()
        for metric in figures
        for model, side in ((mine, figures), (theirs, figures.get("against", {})))
        if metric != "against" and metric in side
    ]
    shown = 4 if theirs else 3
    return Table(("Task", "Metric", "Value", "Model")[:shown], [row[:shown] for row in rows])


@stage("evaluate")
def evaluate_model(
    config: RunConfig, manifest: Manifest, against: RunConfig | None = None, known: Mapping[str, TaskResult] = {}
) -> tuple[Evaluation, Description]:
    """Each config names its model as `load_parameters_path`. `known` is what its training job has scored."""
    if not manifest.eval_sets and not config.training.eval_tasks:
        raise SettingsError(
            "There is nothing to score on. Give 'eval_sets=name=pattern', grain_eval_files or eval_tasks."
        )
    mine = scores_of(config, manifest, known)
    evaluation = _kept(config, manifest, mine)
    model, other = config.model.load_parameters_path, against.model.load_parameters_path if against else ""
    if against:
        evaluation = _beside(evaluation, mine, scores_of(against, manifest), manifest)
    tables = [sets_table(evaluation.sets, evaluation.data), _tasks_table(evaluation.tasks, model, other)]
    tables += [_models_table(evaluation.sets, model, other)] if against else []
    tables = [table for table in tables if table.rows]
    counts = {"sets": len(evaluation.sets), "tasks": len(evaluation.tasks)}
    scored_on = f"{counted(counts['sets'], 'set')} and {counted(counts['tasks'], 'task')}"
    headline = f"{model} on {scored_on}" + (f", against {other}" if against else "")
    skipped = {name: each.figures["skipped_records"] for name, each in mine.sets.items()}
    warnings = [f"Left out of {name}: {counted(count, 'damaged record')}." for name, count in skipped.items() if count]
    for name, each in mine.sets.items():
        dropped = each.figures["dropped_tokens"]
        if dropped and manifest.eval_sets[name].kind == "conversations":
            warnings.append(f"Left out of {name}: {dropped:,} tokens of conversations too long or without an answer.")
    names = {"data": evaluation.data} | ({"against": other} if against else {})
    return evaluation, Description(headline, counts | names, evaluation.cached, tables, warnings)
