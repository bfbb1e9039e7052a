"""What a run would train on, and the memory and time that it would take. It reads a sample, and rents nothing."""

import collections
import contextlib
import dataclasses
import math
import os
import queue
import statistics
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache
from headrace.curation.options import CurationOptions
from headrace.datasets.blocks import laid_out
from headrace.datasets.manifest import Manifest, Source
from headrace.errors import HeadraceError, TransientError
from headrace.parallel import map_in_threads
from headrace.run_folder import RunFolder, stream_lines
from headrace.schema import Role
from headrace.tokenizers.loading import load_tokenizer
from headrace.tokenizers.report import TokenizerReport
from tasks.reports.summary import RunSummary
from tasks.stages.compile import compile_step
from tasks.stages.discover import discover_dataset
from tasks.stages.preflight import read_by_hosts
from tasks.stages.tokenizer import needs_tokenizer, prepare_tokenizer
from tasks.starting import starting_point
from tasks.starting.defaults import filled, in_settings, of_a_run, with_defaults
from tasks.starting.recipe import Length, recipe_for
from tpu_jobs.accelerators import Slice, known_device
from tpu_jobs.compiling.choosing import Candidates
from tpu_jobs.compiling.compilers import compiler_version
from tpu_jobs.huggingface.sources import open_run
from tpu_jobs.launchers import launcher_for
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.weight_specs import trained_count, training_flops, weight_count
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import Plan, global_batch_size
from tpu_jobs.run_record import RunRecord
from tpu_jobs.step_plan import StepPlan
from tpu_jobs.training.pipelines import Pipelines

_SECONDS_FOR_AN_ANSWER = 10  # the clients would wait for minutes on a machine that cannot reach the bucket
_MOST_TOKENIZER_CHARS = 10_000_000
_SAMPLED_BATCHES, _SAMPLED_BYTES = 64, 256 << 20
_BEST_TOKENS_A_WEIGHT, _FAR = 20, 10  # arXiv 2203.15556
_HARMLESS_PASSES = 4  # arXiv 2305.16264
# Without an earlier run to go by.
_ASSUMED_MFU, _FLOPS_OF_A_CORE, _FLOPS_OF_ANY_GPU = 0.4, 50e9, 100e12
_SECONDS_TO_START = {False: 10, True: 600}  # by whether the launcher is remote


class Forecast(NamedTuple):
    """A figure is None if it needs something that cannot be read from here."""

    weights: int | None = None
    trained_weights: int | None = None
    steps: int | None = None
    tokens: int | None = None
    passes: float | None = None
    bytes_per_device: int | None = None
    hours: float | None = None
    chip_hours: float | None = None
    devices: str = ""
    memory_from: str = ""
    speed_from: str = ""  # an earlier run's name, or nothing if it is assumed
    chosen: str = ""
    notes: tuple[str, ...] = ()


class _Earlier(NamedTuple):
    folder: RunFolder
    record: RunRecord
    plan: Plan
    summary: RunSummary


class _Sample(NamedTuple):
    manifest: Manifest
    factors: list[float]  # by which each whole source is larger
    tokenizer: TokenizerReport | None


class _Batches(NamedTuple):
    rows: int
    length: int
    targets: float  # in one batch
    steps_per_epoch: float | None


def _require_reach(config: RunConfig) -> None:
    paths = [config.tokenizer.tokenizer_path, *(path for _, path in read_by_hosts(config))]
    one_in_each = {storage.bucket_of(path): path for path in paths if storage.bucket_of(path)}
    answers: queue.SimpleQueue[object] = queue.SimpleQueue()

    def ask(path: str) -> None:
        try:
            answers.put(storage.stat(path))
        except Exception as error:
            answers.put(error)

    for bucket, path in one_in_each.items():
        threading.Thread(target=ask, args=(path,), daemon=True).start()
        try:
            answer = answers.get(timeout=_SECONDS_FOR_AN_ANSWER)
        except queue.Empty:
            raise TransientError(f"{bucket} does not answer.") from None
        if isinstance(answer, Exception):
            raise answer


def _finished(folder: RunFolder) -> _Earlier | None:
    try:
        summary = RunSummary.load(folder.summary)
        if summary.status != "completed":
            return None
        return _Earlier(folder, RunRecord.load(folder.record), Plan.load(folder.plan), summary)
    except (HeadraceError, OSError):  # it is no run, or one that tells nothing
        return None


def _earlier_runs(base: str) -> list[_Earlier]:
    """The newest first."""
    folders = [RunFolder(f"{base}/{name}") for name in storage.list_folder(base).folders]
    return sorted(filter(None, map_in_threads(_finished, folders)), key=lambda x: x.summary.started_at, reverse=True)


def _stored_bytes(source: Source) -> int:
    return max(sum(shard.stored_bytes for shard in source.shards), 1)


def _sample_of(config: RunConfig) -> _Sample:
    """Some shards of each source, since a compressed one has to be unpacked. Nothing is validated or curated."""
    whole = discover_dataset.function(config)[0].train
    some = [x.replace(shards=x.shards[:: math.ceil(_stored_bytes(x) / _SAMPLED_BYTES)]) for x in whole.sources]
    factors = [_stored_bytes(each) / _stored_bytes(part) for each, part in zip(whole.sources, some, strict=True)]
    train = laid_out(whole.replace(sources=tuple(some)), Cache(config.cache_dir))
    manifest, tokenizer = Manifest(train=train, max_bad_fraction=1), None
    if needs_tokenizer(config, manifest):
        chars = min(config.tokenizer.max_corpus_chars, _MOST_TOKENIZER_CHARS)
        sampled = config if starting_point.record_to_resume(config) else config.replace(max_corpus_chars=chars)
        tokenizer = prepare_tokenizer.function(sampled, manifest)[0]
    return _Sample(manifest, factors, tokenizer)


def _batches(config: RunConfig, sample: _Sample, shape: Architecture, devices: int) -> _Batches:
    manifest, tokenizer = sample.manifest, load_tokenizer(sample.tokenizer.path) if sample.tokenizer else None
    pipelines = Pipelines(config, objective_for(config, manifest).rows, manifest, tokenizer, shape.vocab_size)
    if starting_point.record_to_resume(config):
        plan = Plan.load(config.run_folder.plan)
        rows, pipelines = plan.global_batch_size, pipelines.under(plan)
    else:
        rows, pipelines = pipelines.first_batch(devices)
    steps = 0.0
    for source, factor in zip(manifest.train.sources, sample.factors, strict=True):
        alone = manifest.replace(train=manifest.train.replace(sources=(source,)))
        steps += factor * dataclasses.replace(pipelines, manifest=alone).steps_per_epoch(rows, None)
    return _Batches(rows, pipelines.training_length, rows * pipelines.targets_in_a_row(_SAMPLED_BATCHES), steps)


def _kept_by_curation(config: RunConfig, earlier: list[_Earlier]) -> float | None:
    """The share of the bytes that the same rules kept of the same data's name, in the last run that had them."""
    keys = [*CurationOptions.model_fields, "dataset_path", "dataset_name", "grain_train_files"]
    for run in earlier:
        counts = run.summary.stages.get("curate", {})
        if counts.get("bytes_in") and starting_point.has_settings(run.record, config, keys):
            return float(counts["bytes_out"] / counts["bytes_in"])
    return None


def _step_flops(settings: dict[str, Any], shape: Architecture, rows: int, length: int) -> float:
    passes = 8 / 3 if settings["use_dpo"] else 1  # both sides of a pair, and the reference
    return passes * rows * length * training_flops(shape, length)


def _flops_of(run: _Earlier) -> float:
    length = run.plan.row_length or run.record.settings["max_target_length"]
    return _step_flops(run.record.settings, run.record.architecture, run.plan.global_batch_size, length)


class _Speed(NamedTuple):
    """In seconds."""

    step: float
    start: float  # with compiling
    evaluation: float = 0
    save: float = 0
    run_name: str = ""


def _times_in(steps: int, period: int | None) -> int:
    """How often a run does what it does so often, and at its end."""
    return math.ceil(steps / period) if period else 1


def _measured_speed(run: _Earlier, flops_of_a_device: float) -> _Speed | None:
    seconds = [line["seconds"] for line in stream_lines(run.folder.metrics)]
    if len(seconds) < 2:
        return None
    paid, settings = collections.defaultdict(float, run.summary.paid_seconds), run.record.settings
    scale = flops_of_a_device / (_flops_of(run) / run.record.devices)
    return _Speed(
        step=statistics.fmean(seconds[len(seconds) // 2 :]) * scale,  # the first ones take longer
        start=(paid["setup"] + paid["compiling"]) / max(run.summary.attempts, 1),
        evaluation=paid["evaluating"] / _times_in(len(seconds), settings["eval_interval"]),
        save=paid["saving"] / _times_in(len(seconds), settings["checkpoint_period"]),
        run_name=run.summary.run_name,
    )


def _speed(config: RunConfig, flops: float, target: Slice, earlier: list[_Earlier]) -> _Speed:
    """By the earlier run whose step is nearest in work, among those on this kind of device and in this precision."""
    device, is_remote = target.device, launcher_for(config).remote

    def is_alike(record: RunRecord) -> bool:
        if record.settings["dtype"] != config.model.dtype or not record.devices:
            return False
        if device.jax_kind:
            theirs, ours = known_device(record.device_kind), known_device(device.jax_kind)
            return theirs == ours if ours else record.device_kind == device.jax_kind
        # Devices that no setting names are known by where they stand.
        same_place = starting_point.has_settings(record, config, ("launcher", "partition"))
        return same_place and (is_remote or record.device_kind == "cpu")

    def distance(run: _Earlier) -> tuple[float, int]:
        unlike = run.record.differences(run.record.replace(settings=config.flat()), Role.COMPILED)
        return abs(math.log(_flops_of(run) / flops)), len(unlike)

    for run in sorted((each for each in earlier if is_alike(each.record)), key=distance):
        # Local hosts on a CPU share its cores, so more of them are no faster.
        sharers = target.chips if is_remote or device.jax_kind else run.record.devices
        if speed := _measured_speed(run, flops / sharers):
            return speed
    if device.peak_tflops:
        rate = _ASSUMED_MFU * device.peak_tflops * 1e12 * target.chips
    elif target.has_gpus:
        rate = _FLOPS_OF_ANY_GPU * target.chips
    else:
        rate = _FLOPS_OF_A_CORE * (os.cpu_count() or 1) * (target.chips if is_remote else 1)
    return _Speed(flops / rate, _SECONDS_TO_START[is_remote])


def _memory(config: RunConfig, shape: Architecture, target: Slice, may_compile: bool) -> tuple[int, str]:
    if may_compile and target.device.jax_kind and compiler_version(target):
        (verdict, _), _ = compile_step.function(config, target)
        if verdict:
            return verdict.bytes_per_device, "the compiler"
    candidates = Candidates(config, shape, target)
    is_chosen = target.has_gpus and config.model.chooses_its_plan(on_gpus=True)
    plan = candidates.likely_to_fit() if is_chosen else StepPlan.as_set(config)
    return round(candidates.rough_bytes_with_logits(plan)), "the arrays' sizes"


def _steps_done(config: RunConfig) -> int:
    branch = config.model.load_full_state_path
    done = config.run_folder.steps_saved() if starting_point.record_to_resume(config) else 0
    return done or (open_run(branch).step if branch else 0)


def _about_the_data(config: RunConfig, weights: int, tokens_of_data: float, passes: float) -> Iterator[str]:
    if passes > _HARMLESS_PASSES:
        yield f"The data is read {passes:,.0f} times. Past about {_HARMLESS_PASSES}, a model begins to memorize it."
    if config.model.starting_model:
        return
    ratio = tokens_of_data / weights
    figures = f"it has {ratio:,.3g} tokens for each weight, where about {_BEST_TOKENS_A_WEIGHT} use the time best"
    if ratio < _BEST_TOKENS_A_WEIGHT / _FAR:
        yield f"The data is far too little for this model: {figures}. Take a smaller model, or tune a trained one."
    elif ratio > _BEST_TOKENS_A_WEIGHT * _FAR:
        yield f"The data is far too much for this model: {figures}. A larger model would learn more from it."


def _figures(config: RunConfig, data: _Sample | None, earlier: list[_Earlier]) -> Forecast:
    """Without `data`, only what follows from the settings."""
    target, notes = launcher_for(config).devices(), []
    shape = starting_point.architecture(config, data.tokenizer.vocab_size if data and data.tokenizer else None)
    if data:
        batches = _batches(config, data, shape, target.chips)
    else:
        rows, length = global_batch_size(config.training, target.chips), config.pipeline.max_target_length
        batches = _Batches(rows, length, rows * length, None)
    sized = config.replace(global_batch_size=batches.rows, per_device_batch_size=None, max_target_length=batches.length)
    memory, memory_from = _memory(sized, shape, target, may_compile=bool(data))
    if 0 < target.device.usable_bytes < memory:
        notes.append(f"The step may not fit, since a device has {target.device.usable_bytes / (1 << 30):.1f} GiB.")
    found = Forecast(weight_count(shape), trained_count(shape), bytes_per_device=memory, memory_from=memory_from)
    found = found._replace(devices=target.name if target.device.memory_bytes else "the CPU")

    steps: float | None = config.training.steps
    if data and batches.steps_per_epoch is not None:
        kept = _kept_by_curation(config, earlier) if config.curation.is_wanted else 1
        if kept is None:
            notes.append("Curation has not run on this data yet, so all of it is counted.")
        steps_per_epoch = batches.steps_per_epoch * (kept or 1)
        steps, passes = length_of_run = Length.of(config, steps_per_epoch)
        notes += _about_the_data(config, weight_count(shape), steps_per_epoch * batches.targets, passes)
        found = found._replace(
            passes=passes, chosen=in_settings(filled(config, of_a_run(config) or recipe_for(config, length_of_run)))
        )
    if steps is None:
        return found._replace(notes=tuple(notes))

    speed = _speed(config, _step_flops(config.flat(), shape, batches.rows, batches.length), target, earlier)
    done = _steps_done(config) if data else 0
    if done:
        notes.append(f"The hours leave out the {done:,} steps that are done.")
    left, options = max(math.ceil(steps) - done, 0), config.training
    pauses = speed.evaluation * _times_in(left, options.eval_interval)
    pauses += speed.save * _times_in(left, options.checkpoint_period)
    hours = (speed.start + left * speed.step + pauses) / 3600
    chip_hours = hours * target.chips if launcher_for(config).rents_slice else None
    if chip_hours and chip_hours > (config.cloud.max_chip_hours or math.inf):
        notes.append(f"The run would stop early, at max_chip_hours={config.cloud.max_chip_hours:g}.")
    totals: Any = {"steps": math.ceil(steps), "tokens": round(steps * batches.targets), "notes": tuple(notes)}
    return found._replace(hours=hours, chip_hours=chip_hours, speed_from=speed.run_name, **totals)


def _without_data(config: RunConfig, problem: Exception, reaches_storage: bool) -> Forecast:
    found = Forecast()
    if reaches_storage or not (config.model.starting_model or config.tokenizer.tokenizer_path):  # they hold the shape
        with contextlib.suppress(HeadraceError, OSError):
            found = _figures(with_defaults(config.replace(run_name="")), None, [])
    return found._replace(notes=(f"The data is not counted. {problem}", *found.notes))


def forecast(config: RunConfig) -> Forecast:
    """Settings can be checked on a machine that cannot reach their data, so what is in the way is only named."""
    starting_point.require_base_for_adapters(config)
    try:
        _require_reach(config)
    except (HeadraceError, OSError) as error:
        return _without_data(config, error, reaches_storage=False)
    try:
        config = with_defaults(starting_point.with_champions(config))
        return _figures(config, _sample_of(config), _earlier_runs(config.output.base_output_directory))
    except (HeadraceError, OSError) as error:
        return _without_data(config, error, reaches_storage=True)
