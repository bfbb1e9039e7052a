"""Stage: enter a retrained model in the registry, which promotes it if it passes the gate."""

import math

from configs.loader import load_config
from configs.run_config import RunConfig
from headrace.datasets.manifest import GATE
from headrace.errors import SettingsError
from headrace.growth import fingerprint
from headrace.stores.registry import Candidate, Records, Registry
from headrace.tokenizers.report import TokenizerReport
from tasks.reports.description import Description, Table
from tasks.reports.lineage import lineage_of
from tasks.runners.stage import stage
from tasks.stages.drift import Profile
from tasks.stages.start import Start
from tpu_jobs.exchange.sources import open_run
from tpu_jobs.records.run_record import RunRecord
from tpu_jobs.records.spec import JobResult

_LISTED_CANDIDATES = 10
_LOSSLESS_ROUND_TRIP = 0.9  # SentencePiece's own U+2581 spoils a few documents


def _scoring(config: RunConfig) -> str:
    """BOS and EOS add or remove predictions, and a tokenizer that loses text leaves less to predict."""
    tokenizer = TokenizerReport.load_if_present(config.run_folder.tokenizer_report)
    lossy = tokenizer.fingerprint if tokenizer and tokenizer.round_trip < _LOSSLESS_ROUND_TRIP else None
    return fingerprint(config.pipeline.add_bos, config.pipeline.add_eos, lossy)


def _start_bits_per_byte(config: RunConfig, result: JobResult) -> float | None:
    if start := result.starting_scores.get(GATE):
        return start["bits_per_byte"]  # type: ignore[no-any-return]
    if config.model.starting_model or not result.gate_tokens_per_byte:
        return None
    return math.log2(RunRecord.load(config.run_folder.record).architecture.vocab_size) * result.gate_tokens_per_byte


def promote_by_hand(path: str, config: RunConfig) -> tuple[Registry, Records]:
    """`path` is a run's folder or one of its checkpoints. By default it joins the model that it was trained as."""
    folder, step, record = open_run(path)
    base, _, run_name = folder.path.rpartition("/")
    unset = load_config([]).output
    if config.output.base_output_directory not in (base, unset.base_output_directory):
        raise SettingsError(f"{folder.path} is not in {config.output.base_output_directory}. Copy it there first.")
    named = "model_name" in config.output.model_fields_set
    registry = Registry(base, config.output.model_name if named else record.settings["model_name"])
    return registry, registry.promote(Candidate(run_name=run_name, step=step, lineage=lineage_of(folder)))


def _describe(candidate: Candidate, records: Records) -> Description:
    rows = []
    for each in reversed(records.candidates[-_LISTED_CANDIDATES:]):
        score = each.gate_bits_per_byte and f"{each.gate_bits_per_byte:.4f}"
        rows.append((each.run_name, records.standing(each), score, each.reason))
    kept = "The model is kept. `headrace promote` promotes it anyway."
    return Description(
        f"{candidate.decision}: {candidate.reason}",
        {"decision": candidate.decision, "champion": records.champion.run_name if records.champion else None},
        tables=[Table(("Run", "Standing", "Bits per byte on the gate", "Why"), rows)],
        warnings=[] if candidate.decision == "promoted" else [kept],
    )


@stage("promote")
def submit_candidate(start: Start, result: JobResult, data: Profile, *work: str) -> tuple[Candidate, Description]:
    config = start.config
    candidate = Candidate(
        run_name=config.output.run_name,
        step=result.steps,
        lineage=lineage_of(config.run_folder),
        gate=start.gate,
        gate_bits_per_byte=result.gate_bits_per_byte,
        start_bits_per_byte=_start_bits_per_byte(config, result),
        scoring=_scoring(config),
        work=work,
        data_profile=data,
    )
    records = config.registry.submit(candidate, config.retraining.promotion_tolerance)
    decided = records.find(candidate.id) or candidate
    return decided, _describe(decided, records)
