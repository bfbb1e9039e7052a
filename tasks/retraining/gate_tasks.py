"""The gate's tasks: each model's result on each example. Those of the rival are asked as the candidate's were."""

import contextlib
from collections.abc import Mapping

from configs.run_config import RunConfig
from headrace.datasets.manifest import Manifest, Split
from headrace.formats.interface import Columns
from headrace.registry import Candidate, Registry, TaskScore
from headrace.schema import DamagedFileError
from headrace.tokenizers.loading import load_tokenizer
from tasks.evaluation.scores import scores_of
from tasks.evaluation.settings import for_scoring, with_template_of
from tasks.retraining.gate import can_be_scored
from tasks.retraining.night import Night
from tpu_jobs.lm_eval.task_files import as_tasks_see_it
from tpu_jobs.protocol.spec import TaskResult

CHAT = "chat"  # the gate set of a chat model's own answers

Results = dict[str, TaskResult]  # by the task's name

_NO_SETS = Manifest(train=Split(name="", sources=(), columns=Columns(("text",), token_ids=False)))


def stored_result(registry: Registry, model: Candidate, key: str) -> TaskResult | None:
    with contextlib.suppress(DamagedFileError):
        return TaskResult.load_if_present(registry.task_result_path(model, key))
    return None


def save_results(registry: Registry, model: Candidate, results: Mapping[str, TaskResult]) -> tuple[TaskScore, ...]:
    scores = []
    for task, result in results.items():
        result.save(registry.task_result_path(model, result.key))
        scores += [
            TaskScore(
                task=task, metric=metric, key=result.key, value=each.value, higher_is_better=each.higher_is_better
            )
            for metric, each in result.metrics.items()
        ]
    return tuple(scores)


class NightTasks:
    def __init__(self, night: Night, step: int, of_job: Results) -> None:
        self._night = night
        self.results: Results = {}
        if night.config.training.eval_tasks:
            config = for_scoring(night.config, night.config.run_folder.checkpoint(step))
            self._config: RunConfig = as_tasks_see_it(config, load_tokenizer(config.tokenizer.tokenizer_path))
            self.results = scores_of(self._config, _NO_SETS, of_job).results

    def _of(self, location: str) -> Results:
        return scores_of(with_template_of(self._config, for_scoring(self._config, location)), _NO_SETS).results

    def of_start(self) -> Results:
        """For a first candidate."""
        start = self._night.config.model.starting_model
        return self._of(start) if self.results and start and not self._night.champion else {}

    def score_champion_if_needed(self) -> None:
        """As when a task is new, or its files have changed."""
        night, champion = self._night, self._night.champion
        if not champion or not can_be_scored(night, champion):
            return
        if not all(stored_result(night.registry, champion, each.key) for each in self.results.values()):
            scores = save_results(night.registry, champion, self._of(night.registry.checkpoint(champion)))
            night.write(lambda records: records.with_task_scores(champion.id, scores))
