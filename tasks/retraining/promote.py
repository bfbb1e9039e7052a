"""Stage: enter a retrained model in the registry, which promotes it if it passes the gate."""

import math

from configs.loader import load_config
from configs.run_config import RunConfig
from headrace.datasets.manifest import GATE
from headrace.errors import SettingsError
from headrace.pipeline.tally import Tally
from headrace.registry import Candidate, Effort, Records, Registry
from headrace.run_folder import RunFolder
from tasks.reports.description import Description, Table
from tasks.reports.lineage import lineage_of
from tasks.reports.summary import SummaryFields
from tasks.retraining import gate
from tasks.retraining.drift import Profile
from tasks.retraining.earlier_work import settings_key
from tasks.retraining.gate_tasks import CHAT, NightTasks, save_results
from tasks.retraining.ledger import copy_ledger
from tasks.retraining.night import Night, Selection
from tasks.retraining.seen import Reach, write_reached
from tasks.retraining.taught import require_nothing_forgotten
from tasks.retraining.verdict import Comparison, GateJudge
from tasks.retraining.wrong_answers import shards_with_wrong_answers
from tasks.runners.stage import stage
from tpu_jobs.huggingface.sources import open_run
from tpu_jobs.protocol.history import outcomes
from tpu_jobs.protocol.spec import JobResult
from tpu_jobs.run_record import RunRecord

_LISTED_CANDIDATES = 10


def _start_bits_per_byte(config: RunConfig, result: JobResult) -> float | None:
    if start := result.starting_scores.get(GATE):
        return start["bits_per_byte"]  # type: ignore[no-any-return]
    if config.model.starting_model or not result.gate_tokens_per_byte:
        return None
    return math.log2(RunRecord.load(config.run_folder.record).architecture.vocab_size) * result.gate_tokens_per_byte


def _effort(folder: RunFolder, selection: Selection, reach: Reach, result: JobResult) -> Effort:
    ended = outcomes(folder).values()
    return Effort(
        trained_on=selection.trained_on,
        new_documents=reach.new,
        replayed_documents=reach.replayed,
        tokens=Tally(**result.tally).tokens - result.skipped_tokens,
        seconds=sum(each.seconds for each in ended),
        chip_hours=sum(each.chip_hours for each in ended),
    )


def _scores_of_start(night: Night) -> dict[str, gate.Scores]:
    """For a first candidate. On a first set of text, its job has scored the starting model already."""
    first = next(iter(night.gates), "")
    others = {name: each for name, each in night.gates.items() if name != first or each.kind != "text"}
    start = night.config.model.starting_model
    if not others or not start or night.champion:
        return {}
    return gate.score_model(night.config, start, night.registry.gate_splits(others))


def _describe(candidate: Candidate, night: Night, compared: list[Comparison]) -> Description:
    records, rows = night.records, []
    for each in reversed(records.candidates[-_LISTED_CANDIDATES:]):
        score = each.gate_bits_per_byte and f"{each.gate_bits_per_byte:.4f}"
        rows.append((each.run_name, records.standing(each), score, each.reason))
    tables = [Table(("Run", "Standing", "Bits per byte on the gate", "Why"), rows)]
    if compared:
        names = [each.name for each in compared]
        sets = [
            (
                each.name.removeprefix("the set ") + (", before it grew" if each.name in names[:at] else ""),
                each.items,
                f"{each.score:.4f} {each.measure}",
                f"{each.rival} {each.theirs:.4f}",
                each.change,
            )
            for at, each in enumerate(compared)
        ]
        tables.insert(0, Table(("Set", "Documents", "Score", "Against", "Change, with its interval"), sets))
    counts: dict[str, object] = {
        "decision": candidate.decision,
        "champion": records.champion.run_name if records.champion else None,
    }
    scores = {name: candidate.score_on(each) for name, each in night.gates.items()}
    scores |= {each.task: each.value for each in candidate.task_scores if each.label == f"{CHAT} (divergence)"}
    counts["task_scores"] = {each.label: each.value for each in candidate.task_scores}
    kept = "This model's files are kept, and `headrace promote` would promote it anyway."
    return Description(
        f"{candidate.decision}: {candidate.reason}",
        counts | {"gate_scores": scores},
        tables=tables,
        warnings=[] if candidate.decision == "promoted" else [kept],
    )


@stage("promote")
def submit_candidate(
    night: Night, result: JobResult, work: tuple[str, ...], given: RunConfig, data_profile: Profile
) -> tuple[SummaryFields, Description]:
    """`given` are the settings before the night chose its start and its schedule."""
    config, selection = night.config, night.plan.selection
    assert selection is not None
    reach = write_reached(night, selection, result.steps)
    candidate = Candidate(
        run_name=night.name,
        step=result.steps,
        lineage=lineage_of(config.run_folder),
        gate=next(iter(night.gates.values()), None),
        gate_bits_per_byte=result.gate_bits_per_byte,
        start_bits_per_byte=_start_bits_per_byte(config, result),
        scoring=gate.scoring_of(config, config.run_folder),
        effort=_effort(config.run_folder, selection, reach, result),
        work=work,
        settings_key=settings_key(given),
        data_profile=data_profile,
    )
    scores = gate.scores_of_candidate(night, result.steps) if night.gates else {}
    tasks = NightTasks(night, result.steps, result.task_results)
    task_scores = save_results(night.registry, candidate, tasks.results)
    task_scores += save_results(night.registry, candidate, {CHAT: result.chat} if result.chat else {})
    candidate = candidate.replace(gate_scores=gate.save_scores(night, candidate, scores), task_scores=task_scores)
    tasks.score_champion_if_needed()
    judge = GateJudge(
        night.registry,
        candidate,
        night.gates,
        scores,
        config.retraining.promotion_tolerance,
        start_scores=_scores_of_start(night),
        tasks=tasks.results,
        start_tasks=tasks.of_start(),
        task_tolerance=config.retraining.task_tolerance,
        chat=result.chat,
    )
    judge(night.records)
    lost_answers = any(each.is_of_answers and each.verdict == "rejected" for each in judge.compared)
    wrong = shards_with_wrong_answers(night, given) if lost_answers else []
    had_new_data = selection.new_documents > 0
    night.records = night.registry.submit(candidate, judge, night.gates, (*selection.to_blame, *wrong), had_new_data)
    decided = night.records.find(candidate.id) or candidate
    waiting = reach.waiting_if_promoted if decided.decision == "promoted" else reach.waiting_otherwise
    if decided.has_blamed:
        waiting -= selection.blamed_documents + sum(part.documents for each in wrong for part in each.hashes)
        waiting = max(waiting, 0)  # a gate's copies are among those hashes
    verdict = {"promotion": decided.decision, "reason": decided.reason}
    documents = {"new_documents": reach.new, "replayed_documents": reach.replayed, "waiting_documents": waiting}
    return verdict | documents, _describe(decided, night, judge.compared)


def promote_by_hand(path: str, config: RunConfig) -> tuple[Registry, Records]:
    """`path` is a run's folder or one of its checkpoints. By default it joins the model that it was trained as."""
    folder, step, record = open_run(path)
    base, _, run_name = folder.path.rpartition("/")
    unset = load_config([]).output
    if config.output.base_output_directory not in (base, unset.base_output_directory):
        raise SettingsError(f"{folder.path} is not in {config.output.base_output_directory}. Copy it there first.")
    named = "model_name" in config.output.model_fields_set
    registry = Registry(base, config.output.model_name if named else record.settings["model_name"])
    require_nothing_forgotten(registry, folder.checkpoint(step), "promoted")
    copy_ledger(folder.ledger, registry.ledger_of(run_name))
    return registry, registry.promote(Candidate(run_name=run_name, step=step, lineage=lineage_of(folder)))
