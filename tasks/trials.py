"""The trials of `tune`: the grid that `--vary KEY=A,B,C` describes, whether they can be compared, and which is best."""

import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from configs.loader import given_settings
from configs.run_config import GROUP_OF, GROUPS, RunConfig, setting_names
from headrace.datasets.manifest import Manifest
from headrace.errors import SettingsError, listed, option
from headrace.run_folder import RunFolder, stream_lines
from headrace.schema import Role, Stored, fingerprint
from tasks.reports.summary import RunSummary
from tasks.starting.starting_point import PreparedData, has_settings, job_spec
from tpu_jobs.run_record import RunRecord

Resolve = Callable[[list[str]], RunConfig]  # the user's settings, with these overrides after them
Measure = Literal["tasks", "bits_per_byte", "loss", "train_loss"]

_LONGEST_NAME_BYTES = 200


class TrialList(Stored):
    """In a tuning's folder, for `cancel`."""

    run_names: tuple[str, ...]


def trial_folders(tuning: RunFolder) -> list[str]:
    """Empty for a run that is no tuning."""
    trials = TrialList.load_if_present(tuning.trials)
    base = tuning.path.rpartition("/")[0]
    return [f"{base}/{name}" for name in trials.run_names] if trials else []


class Trial(NamedTuple):
    values: dict[str, Any]  # of the varied settings, as validation has read them
    config: RunConfig

    @property
    def label(self) -> str:
        return " ".join(f"{key}={shown(value)}" for key, value in self.values.items())

    def named_after(self, tuning: str) -> "Trial":
        """By its values alone, so that a grid with other values around it finds it finished."""
        words = "-".join(f"{key}-{shown(value)}" for key, value in sorted(self.values.items()))
        name = f"{tuning}-{words}"
        if re.search(r"[^\w.+-]", words, re.ASCII) or len(name.encode()) > _LONGEST_NAME_BYTES:
            start = tuning.encode()[: _LONGEST_NAME_BYTES - 13].decode(errors="ignore")
            name = f"{start}-{fingerprint(self.values)[:12]}"
        return self._replace(config=self.config.replace(run_name=name))


def shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _typed_values(text: str) -> tuple[str, list[str]]:
    """A value that is a list stands in brackets."""
    key, _, values = text.partition("=")
    typed = [each.strip() for each in re.findall(r"\s*\[[^\]]*\]|[^,]+", values) if each.strip()]
    if not key.strip() or not typed:
        raise SettingsError(
            f"{option('vary')} takes KEY=A,B,C, such as learning_rate=0.003,0.01,0.03, and not {text!r}."
        )
    (name,) = given_settings([f"{key}="])
    if GROUP_OF[name] == "output":
        raise SettingsError(f"{name} cannot be varied: it is the same for all trials.")
    return name, typed


def trials_of(vary: Sequence[str], resolve: Resolve) -> list[Trial]:
    """Every combination is checked before any is trained."""
    varied: dict[str, list[str]] = {}
    for key, values in map(_typed_values, vary):
        varied.setdefault(key, []).extend(values)
    if not varied:
        raise SettingsError(f"Say what to vary, such as {option('vary')} learning_rate=0.003,0.01,0.03.")
    trials = {}
    for combination in itertools.product(*varied.values()):
        config = resolve([f"{key}={value}" for key, value in zip(varied, combination, strict=True)])
        trial = Trial({key: config.flat()[key] for key in varied}, config)
        trials[trial.label] = trial  # 1e-3 and 0.001 are one trial
    return [*trials.values()]


class TrialResult(NamedTuple):
    trial: Trial
    summary: RunSummary
    cached: bool = False  # an earlier start had finished it

    @property
    def status(self) -> str:
        return "diverged" if self.summary.stopped_by == "divergence" else self.summary.status

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """On the tuning's own sets. `evaluate` may have added others to one trial."""
        own = Manifest.load(self.trial.config.run_folder.manifest).eval_sets
        return [figures for name, figures in self.summary.evaluations.items() if name in own]

    def score(self, measure: Measure) -> float | None:
        """The mean over the evaluation sets, or over the last tenth of the steps."""
        if self.status != "completed":
            return None
        if measure == "tasks":
            return self.summary.task_score
        if measure == "train_loss":
            lines = stream_lines(self.trial.config.run_folder.metrics)
            late = (line for line in lines if line["step"] + 1 > 0.9 * self.summary.steps and not line.get("skipped"))
            scores = [line["loss"] for line in late] or [self.summary.train_loss]
        else:
            scores = [figures.get(measure) for figures in self.evaluations]
        return statistics.fmean(scores) if scores and None not in scores else None

    def fields(self, measure: Measure) -> dict[str, Any]:
        told = {"run_name", "run_dir", "steps", "train_loss", "eval_loss", "eval_bits_per_byte", "chip_hours", "error"}
        told |= {"tasks"}
        own = {"settings": self.trial.values, "status": self.status, "score": self.score(measure)}
        return own | self.summary.model_dump(include=told) | {"cached": self.cached}


def common_measure(results: list[TrialResult], with_tasks: bool = True) -> Measure:
    """The team's own tasks first. Then bits per byte, since losses under two tokenizers cannot be compared."""
    completed = [each for each in results if each.status == "completed"]
    has_tasks = with_tasks and all(each.trial.config.training.eval_tasks for each in results)
    measures: tuple[Measure, ...] = ("tasks", "bits_per_byte", "loss") if has_tasks else ("bits_per_byte", "loss")
    return next((one for one in measures if all(each.score(one) is not None for each in completed)), "train_loss")


def ranked(results: list[TrialResult], measure: Measure) -> list[TrialResult]:
    """Trials that do equally well on the tasks are ranked by their loss."""
    of_loss = common_measure(results, with_tasks=False)

    def place(result: TrialResult) -> tuple[bool, float, float]:
        on_tasks = result.score("tasks") if measure == "tasks" else 0
        return result.score(measure) is None, -(on_tasks or 0), result.score(of_loss) or 0

    return sorted(results, key=place)


def _is_its_limit(key: str, value: float) -> bool:
    bounds = GROUPS[GROUP_OF[key]].model_fields[key].metadata
    return any(value in (getattr(each, "ge", None), getattr(each, "le", None)) for each in bounds)


def edge_warnings(best: Trial, trials: list[Trial]) -> list[str]:
    """For each varied number whose best value is the lowest or the highest tried, unless the setting ends there."""
    warnings = []
    for key, value in best.values.items():
        tried = {trial.values[key] for trial in trials if type(trial.values[key]) in (int, float)}
        if key.endswith("_seed") or len(tried) < 2 or type(value) not in (int, float) or _is_its_limit(key, value):
            continue
        if value in (min(tried), max(tried)):
            edge, further = ("lowest", "lower") if value == min(tried) else ("highest", "higher")
            warnings.append(
                f"The best {key}, {shown(value)}, is the {edge} that was tried, so a better one may lie past the edge. "
                f"Add a {further} value and run again: finished trials are not repeated."
            )
    return warnings


def require_comparable(trials: Sequence[Trial], manifests: Sequence[Manifest]) -> None:
    """`manifests` has one for each way in which the trials prepare their data."""
    varied = {key for key in trials[0].values if any(each.values[key] != trials[0].values[key] for each in trials)}
    held_out = {tuple(each.content_fingerprint for each in manifest.eval_sets.values()) for manifest in manifests}
    if len(held_out) > 1 or varied.intersection(setting_names(Role.SCORED_TOKENS)):
        raise SettingsError("The trials would be scored on different held-out data. Vary nothing that changes it.")
    if varied & {"eval_tasks", "eval_task_path"}:
        raise SettingsError("The trials would be scored on different tasks. Give all of them the same.")
    if "dpo_beta" in varied and not trials[0].config.training.eval_tasks:
        raise SettingsError("dpo_beta scales the loss, so its values cannot be ranked by it. Train each on its own.")
    if len(manifests) > 1 and not manifests[0].eval_sets:
        raise SettingsError(
            "Trials with other data or another tokenizer cannot be ranked by their training loss. Give held-out data, "
            "such as with holdout_fraction."
        )
    if trials[0].config.training.eval_steps and (len(manifests) > 1 or varied.intersection(setting_names(Role.BATCH))):
        raise SettingsError("With eval_steps, these trials would be scored on different documents. Leave it unset.")


def earlier_result(trial: Trial, data: PreparedData) -> TrialResult | None:
    """None if the trial has still to run. One that began with other data or settings is refused."""
    folder = trial.config.run_folder
    now = RunRecord.of(job_spec(trial.config, data))
    record = RunRecord.load_if_present(folder.record)
    if not record:
        return None
    summary = RunSummary.load_if_present(folder.summary)
    result = TrialResult(trial, summary, cached=True) if summary else None
    changes = [*record.differences(now, Role.FIXED | Role.OPTIMIZATION).values()]
    if Manifest.load(folder.manifest).content_fingerprint != data.checked.content_fingerprint:
        changes.append("it had other data")
    if record.settings["eval_steps"] != now.settings["eval_steps"]:
        changes.append("eval_steps is another")
    if changes and (folder.checkpoint_steps() or (result and result.status == "completed")):
        raise SettingsError(f"{folder.path} cannot be compared, as {listed(changes)}. Choose another run_name.")
    if not result or changes:
        return None
    if result.status == "diverged":
        may_recover_now = not has_settings(record, trial.config, setting_names(Role.RECOVERY))
        return None if may_recover_now else result
    # The tasks' files may have changed. If they have not, their scores come from the cache.
    is_done = result.status == "completed" and record.work == now.work and not trial.config.training.eval_tasks
    return result if is_done else None
