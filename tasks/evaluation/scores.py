"""A model's scores on sets and tasks: from the cache, and what is not there from one job.

Models and tasks are known by their content, so that a copy has its scores and a changed one has none.
"""

import functools
import logging
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache, CacheEntry, verified
from headrace.chat.encoder import ChatEncoder
from headrace.datasets.manifest import Manifest
from headrace.errors import SettingsError
from headrace.schema import Stored, fingerprint
from headrace.tokenizers.loading import load_tokenizer, read_templates
from headrace.tokenizers.tokenizer import Tokenizer, chat_of, with_chat
from tasks.runners.stage import current_runner
from tasks.starting import starting_point
from tasks.starting.ownership import owning
from tpu_jobs import document_scores
from tpu_jobs.huggingface.base_model import model_content
from tpu_jobs.huggingface.sources import prompt_start
from tpu_jobs.launchers import launcher_for
from tpu_jobs.lm_eval.task_files import as_tasks_see_it, task_keys
from tpu_jobs.protocol.history import last_job
from tpu_jobs.protocol.spec import JobSpec, TaskResult
from tpu_jobs.watching.attempts import Work, run_job

log = logging.getLogger(__name__)

_DOCUMENTS = "documents.npy"


class _Checksum(Stored):
    value: str


def file_checksum(file: storage.File, cache: Cache) -> str:
    """Remembered, since a file on disk may be many gigabytes."""
    if storage.backend_of(file.path).stamp_is_checksum:
        return storage.checksum(file)
    entry = cache.entry("checksums", 1, file, storage.change_time(file))
    known = entry.load(_Checksum)
    if not known:
        known = _Checksum(value=storage.checksum(file))
        entry.save(known)
    return known.value


class _Result(Stored):
    figures: dict[str, Any]


class SetScores(NamedTuple):
    figures: dict[str, Any]
    entry: CacheEntry

    def documents(self) -> npt.NDArray[np.void]:
        scores: npt.NDArray[np.void] = document_scores.load(verified(self.entry.path(_DOCUMENTS)))
        return scores


class ModelScores(NamedTuple):
    sets: dict[str, SetScores]
    results: dict[str, TaskResult]  # by the names in `eval_tasks`
    cached: bool

    @property
    def tasks(self) -> dict[str, dict[str, float]]:
        return {task: metrics for result in self.results.values() for task, metrics in result.figures.items()}

    @property
    def task_score(self) -> float | None:
        """The mean of each task's main metric, with the sign by which more is better."""
        main = [each for result in self.results.values() for each in [*result.metrics.values()][:1]]
        return statistics.fmean(each.value if each.higher_is_better else -each.value for each in main) if main else None


def _tokenizer(config: RunConfig, manifest: Manifest) -> Tokenizer | None:
    options = config.tokenizer
    if options.tokenizer_path:
        tokenizer = load_tokenizer(
            options.tokenizer_path, options.tokenizer_type, special_tokens_in_text=options.special_tokens_in_text
        )
        path = options.chat_template_path
        return with_chat(tokenizer, **read_templates(path)) if path else tokenizer
    if config.training.eval_tasks or not all(split.columns.token_ids for split in manifest.eval_sets.values()):
        raise SettingsError(f"{config.model.load_parameters_path} has no tokenizer. Give its own as tokenizer_path.")
    return None


def _run(
    spec: JobSpec, manifest: Manifest, tokenizer: Tokenizer | None, entries: dict[str, dict[str, CacheEntry]]
) -> None:
    folder = spec.config.run_folder

    def prepare() -> None:
        manifest.save(folder.manifest)
        if tokenizer:
            tokenizer.save(folder.tokenizer)

    result, _ = run_job(
        Work(spec, prepare=prepare), functools.partial(current_runner().show_progress, unit="texts"), set()
    )
    job = last_job(folder)
    hosts = range(launcher_for(spec.config).hosts)
    assert job is not None
    for number, name in enumerate(manifest.eval_sets):
        parts = (document_scores.load(job.document_scores(number, host)) for host in hosts)
        document_scores.save(document_scores.merged(parts), entries["sets"][name].path(_DOCUMENTS))
        entries["sets"][name].save(_Result(figures=result.evaluations[name]))
    for name, of_task in result.task_results.items():
        entries["tasks"][name].save(of_task)


def _figures(entry: CacheEntry) -> dict[str, Any]:
    return _Result.load(entry.path("result.json")).figures


def scores_of(config: RunConfig, manifest: Manifest, known: Mapping[str, TaskResult] = {}) -> ModelScores:
    """Of the model at `load_parameters_path`. The batch, the packing and the machines do not change a score.
    `known` are the results of its training job, which count if the tasks are still the same."""
    cache = Cache(config.cache_dir)
    tokenizer = _tokenizer(config, manifest)
    options = config.pipeline
    if tokenizer and any(split.has_messages for split in manifest.eval_sets.values()):
        ChatEncoder(tokenizer)  # for its refusals, before a job starts
    shape = starting_point.architecture(config, tokenizer.vocab_size if tokenizer else None)
    rows = tokenizer and tokenizer.fingerprint, options.max_target_length, options.add_bos, options.add_eos
    model = (
        model_content(config.model.load_parameters_path, lambda file: file_checksum(file, cache)),
        shape,
        config.model.dtype,
        rows,
        tokenizer and tokenizer.cache_marks,
    )
    pairs = config.training.dpo_beta, options.use_truncation
    chat = [chat_of(tokenizer), options.use_truncation, "exact_match"] if tokenizer else []
    sets = {}
    for name, each in manifest.eval_sets.items():
        data = pairs if each.kind == "pairs" else None, each.content_fingerprint
        sets[name] = cache.entry("scores", 1, model, *data, *(chat if each.is_tuning_data else []))
    tasks = {}
    if config.training.eval_tasks and tokenizer:
        config = as_tasks_see_it(config, tokenizer)
        how = "with" if config.training.apply_chat_template else "without"
        log.info(f"Tasks are run {how} the chat template, on up to {config.training.eval_task_length:,} tokens.")
        for name, key in task_keys(config).items():
            tasks[name] = cache.entry("scores", 2, model, key, chat_of(tokenizer), prompt_start(tokenizer, config))
            if name in known and known[name].key == key:
                tasks[name].save(known[name])

    new_sets = [
        name for name, entry in sets.items() if not (entry.load(_Result) and storage.stat(entry.path(_DOCUMENTS)))
    ]
    new_tasks = [name for name, entry in tasks.items() if not entry.load(TaskResult)]
    if new_sets or new_tasks:
        wanted = [*(sets[name] for name in new_sets), *(tasks[name] for name in new_tasks)]
        left = manifest.with_only(new_sets)
        # Named after its work, so that a command which is started again attaches to the job.
        work = fingerprint([(name, sets[name].folder) for name in new_sets], [tasks[name].folder for name in new_tasks])
        place = {"cache_dir": cache.folder, "base_output_directory": f"{cache.folder}/scoring-jobs", "run_name": work}
        config = config.replace(eval_tasks=tuple(new_tasks), **place)
        spec = JobSpec(
            config=config,
            architecture=shape,
            manifest_path=config.run_folder.manifest,
            data_fingerprint=left.content_fingerprint,
            tokenizer_fingerprint=tokenizer.fingerprint if tokenizer else None,
            only_scores=True,
        )
        with owning(config.run_folder.path) as earlier:
            if not (earlier and all(storage.stat(entry.path("result.json")) for entry in wanted)):
                _run(spec, left, tokenizer, {"sets": sets, "tasks": tasks})
    by_task = {name: TaskResult.load(entry.path("result.json")) for name, entry in tasks.items()}
    by_set = {name: SetScores(_figures(entry), entry) for name, entry in sets.items()}
    return ModelScores(by_set, by_task, not new_sets and not new_tasks)
