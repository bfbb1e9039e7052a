"""What the guard against spikes costs: steps with and without it, in turn, in one process."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.data import Corpus
from benchmarks.measuring import Figure, Measures, measure
from benchmarks.training import shared_settings

_PAIRS, _WARM_PAIRS = 200, 12


def alternating_steps(settings: list[str]) -> Measures:
    import jax

    import headrace
    from configs.loader import load_config
    from tpu_jobs.model.architecture import Architecture
    from tpu_jobs.model.mesh import create_mesh
    from tpu_jobs.objectives import OBJECTIVES
    from tpu_jobs.progress import Health, Limits
    from tpu_jobs.step_plan import StepPlan
    from tpu_jobs.training.device_batches import BatchPlacer
    from tpu_jobs.training.pipelines import Pipelines
    from tpu_jobs.training.step import StepFunctions, step_controls

    class Unguarded(StepFunctions):
        def _accepts(self, loss: Any, norm: Any, terms: Any, limits: Limits) -> Any:
            return terms > 0  # all that a step needs in order to see the data's end

    config, mesh = load_config(settings), create_mesh((1, -1, 1), jax.devices())
    text = OBJECTIVES["text"]
    tokenizer = headrace.load_tokenizer(config.tokenizer.tokenizer_path)
    shape = Architecture.from_options(config.model, tokenizer.vocab_size)
    pipelines = Pipelines(config, text.rows, headrace.discover(config.data), tokenizer, shape.vocab_size)
    placer = BatchPlacer(mesh, 8, 1, config.pipeline.max_target_length, text.rows, 1)
    sides = [
        kind.from_config(config, text, shape, StepPlan.as_set(config), jax.devices())
        for kind in (Unguarded, StepFunctions)
    ]
    compiled = [side.lower_training(*placer.abstract()).compile() for side in sides]
    state, health, ratios = sides[0].initial_state(sides[0].model.initial_weights(0)), Health(), []
    for number, batch in zip(range(_PAIRS), pipelines.training(8, None).build_steps(), strict=False):
        inputs, seconds = placer.put(batch), {}
        for guarded in (True, False) if number % 2 else (False, True):  # the second finds the batch in the cache
            started = time.perf_counter()
            controls = step_controls(1e-3, 0.1, health.limits(number) if guarded else None)
            state, outputs = jax.block_until_ready(compiled[guarded](state, *inputs, controls))
            loss, norm, terms = jax.device_get((outputs.sums["loss"], outputs.gradient_norm, outputs.terms))
            if guarded:
                health = health.after_update(number, float(loss / terms), float(norm), int(terms), 10)
            seconds[guarded] = time.perf_counter() - started
        ratios.append(seconds[True] / seconds[False])
    return {"ratio": statistics.median(ratios[_WARM_PAIRS:]), "pairs": len(ratios) - _WARM_PAIRS}


def run(corpus: Corpus) -> Iterator[Figure]:
    found = measure(alternating_steps, shared_settings(corpus))
    detail = f"the middle of {found['pairs']} pairs"
    yield Figure("Time of a guarded step over an unguarded one's", found["ratio"], at_most=1.02, detail=detail)
