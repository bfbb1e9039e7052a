"""`remat_policy=auto`: compiles a few plans, and takes the cheapest that fits with a margin."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator

import pydantic

from configs.groups import ComputeOptions
from configs.run_config import RunConfig
from headrace.cache import Cache
from headrace.errors import HeadraceError, SettingsError
from headrace.meter import Meter
from headrace.schema import Stored
from tpu_jobs.accelerators import Slice, slice_of, without_default_flags
from tpu_jobs.compiling.compilers import compile_apart
from tpu_jobs.compiling.step import Compiled, kernel_scratch
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.weight_specs import trained_count, training_flops, weight_count
from tpu_jobs.objectives import objective_for
from tpu_jobs.progress import global_batch_size
from tpu_jobs.step_plan import SAFE_POLICY, StepPlan, Verdict

log = logging.getLogger(__name__)


_SECONDS_BEFORE_ANY = 60.0  # a guess at the first compile
# The rest is for the next batch, the evaluation's program, and gaps between buffers.
_USABLE_SHARE = 0.9
# The estimate leaves out the waits for collectives, which would make a plan that repeats them look free.
_BYTES_A_CYCLE = 100
_TRIES_OF_A_KIND = 2
_BYTES_A_LOGIT, _MOST_BYTES_OF_LOGITS = 8, 1 << 30  # with its gradient; more are computed in slices
_STATE_BYTES, _GATHERED_BYTES = 16, 6  # for each weight: with its gradient and moments; a copy and a gradient

# The GPU compiler estimates no time, so there a plan is priced in FLOPs, by the ratios of an H100.
_WORK = {"none": 1.0, "minimal": 1.03, "full": 1.33}
_FLOPS_A_BYTE_IN_MEMORY, _FLOPS_A_BYTE_BETWEEN_CARDS = 200, 2000
_BYTES_A_PART, _BYTES_AN_EXCHANGE = 12, 6  # for each weight: adding to its gradient; gathering it and summing that


class _Timing(Stored):
    seconds: pydantic.PositiveFloat


class PlanMeter:
    """The compiler is silent, so the time left goes by the last plan of this model and slice, or else of any."""

    def __init__(self, accelerator_type: str, shape: Architecture, plans: int) -> None:
        # In this machine's own cache, as `cache_dir` may be a bucket that slower and faster ones share.
        self._entries = [Cache().entry("compile-times", 1, *key) for key in ((accelerator_type, shape), ())]
        last = None
        with contextlib.suppress(OSError):
            last = next(filter(None, (each.load(_Timing) for each in self._entries)), None)
        self._meter = Meter("", plans, "plans", 1 / (last.seconds if last else _SECONDS_BEFORE_ANY))
        self._done = 0

    def expect(self, more: int) -> None:
        self._meter.reach(self._done, self._done + more)

    @contextlib.contextmanager
    def one(self, others_left: int = 0) -> Iterator[None]:
        self.expect(1 + others_left)
        started = time.perf_counter()
        try:
            yield
        finally:
            self._done += 1
            self.expect(others_left)
        with contextlib.suppress(OSError):  # a home that cannot be written must not stop a run
            timing = _Timing(seconds=time.perf_counter() - started)
            for each in self._entries:
                each.save(timing)


def _has_margin(verdict: Verdict) -> bool:
    return verdict.fits and verdict.bytes_per_device <= _USABLE_SHARE * verdict.bytes_available


def _price(verdict: Verdict) -> float:
    return (verdict.estimated_cycles or math.inf) + (verdict.collective_bytes or 0) / _BYTES_A_CYCLE


class Candidates:
    """Rough sizes decide which plans are worth compiling. Only the compiler decides what fits."""

    def __init__(self, config: RunConfig, shape: Architecture, target: Slice) -> None:
        self._config, self._shape, self._target = config, shape, target
        self._given, self._chips = StepPlan.as_set(config), target.chips
        self._memory = _USABLE_SHARE * target.device.usable_bytes
        self._rows = math.ceil(global_batch_size(config.training, target.chips) / target.chips)
        self._positions = objective_for(config).rows.sequences_per_row * config.pipeline.max_target_length
        itemsize = 2 if config.model.dtype == "bfloat16" else 4
        self._bytes_a_row_and_width = self._positions * itemsize
        self._frozen_bytes = weight_count(shape) * itemsize if shape.lora_rank else 0

    def _rough_bytes(self, plan: StepPlan) -> float:
        shape, layers = self._shape, self._shape.base_num_decoder_layers
        heads = (shape.base_num_query_heads + shape.base_num_kv_heads) * shape.head_dim
        of_a_layer = 6 * shape.base_emb_dim + 3 * heads + 5 * shape.base_mlp_dim
        kept = {"none": of_a_layer, "minimal": 2 * (shape.base_emb_dim + heads + shape.base_mlp_dim)}
        width = layers * kept.get(plan.remat_policy, shape.base_emb_dim) + of_a_layer
        activations = self._rows / plan.gradient_accumulation_steps * self._bytes_a_row_and_width * width
        sharers = self._chips if plan.mesh[1] == -1 else plan.mesh[1]
        weights = trained_count(shape) * (_STATE_BYTES / sharers + _GATHERED_BYTES * plan.gathers_once)
        weights += self._frozen_bytes * (1 / sharers + (plan.gathers_once and sharers > 1))
        return activations + weights + kernel_scratch(self._config, shape, plan, self._target)

    def rough_bytes_with_logits(self, plan: StepPlan) -> float:
        """They are small beside a model for which a plan has to be chosen, and most of a small one's memory."""
        logits = self._rows / plan.gradient_accumulation_steps * self._positions * self._shape.vocab_size
        return self._rough_bytes(plan) + min(_BYTES_A_LOGIT * logits, _MOST_BYTES_OF_LOGITS)

    def _rough_flops(self, plan: StepPlan) -> float:
        parts = plan.gradient_accumulation_steps
        work = self._rows * self._positions * training_flops(self._shape, self._config.pipeline.max_target_length)
        exchanges = 0 if self._chips == 1 else 1 if plan.gathers_once else parts
        moving = parts * _BYTES_A_PART * _FLOPS_A_BYTE_IN_MEMORY
        moving += exchanges * _BYTES_AN_EXCHANGE * _FLOPS_A_BYTE_BETWEEN_CARDS
        gathering = exchanges * self._frozen_bytes * _FLOPS_A_BYTE_BETWEEN_CARDS
        return work * _WORK[plan.remat_policy] + moving * trained_count(self._shape) + gathering

    def _in_ever_more_parts(self, plan: StepPlan) -> list[StepPlan]:
        """Multiples of the given number that cut each chip's rows evenly."""
        least = plan.gradient_accumulation_steps
        more = (parts for parts in range(2 * least, self._rows + 1, least) if self._rows % parts == 0)
        return [plan.replace(gradient_accumulation_steps=parts) for parts in (least, *more)]

    def _promising(self, **changes: object) -> list[StepPlan]:
        plans = self._in_ever_more_parts(self._given.replace(**changes))
        return [plan for plan in plans if self._rough_bytes(plan) <= self._memory][:_TRIES_OF_A_KIND]

    def safe(self) -> list[StepPlan]:
        """The settings' own first, and the one that needs the least memory last."""
        in_parts = self._in_ever_more_parts(self._given)
        return [*dict.fromkeys([self._given, *self._promising(), in_parts[-1]])]

    def faster(self) -> Iterator[list[StepPlan]]:
        """Kinds of plans. Within a kind, each needs less memory than the one before."""
        can_gather = self._given.mesh[2] == 1 and self._chips > 1
        for policy in ("none", "minimal"):
            gathered = self._promising(remat_policy=policy, gathers_once=True) if can_gather else []
            yield gathered or self._promising(remat_policy=policy)
        if can_gather and self._given.mesh == ComputeOptions().mesh_axes:  # a mesh that the user chose stays
            yield self._promising(remat_policy="none", gathers_once=True, mesh=(-1, 1, 1))

    def likely_to_fit(self) -> StepPlan:
        """For a step that could not be compiled beforehand."""
        return (self._promising() or self.safe())[-1]

    def fastest_first(self) -> list[StepPlan]:
        """All that promise to fit, and then the one that needs the least memory."""
        plans = [*itertools.chain(*self.faster()), *self._promising()]
        return [*dict.fromkeys([*sorted(plans, key=self._rough_flops), self.safe()[-1]])]


def _until_one_fits(plans: list[StepPlan], compile_one: Callable[[StepPlan], Compiled]) -> Iterator[Compiled]:
    for plan in plans:
        compiled = compile_one(plan)
        verdict = compiled.verdict
        log.info("%s", f"With {plan}: {verdict}{f' {verdict.cost_in_words()}' if verdict.fits else ''}")
        yield compiled
        if _has_margin(verdict):
            return


def _smallest(tried: list[Compiled]) -> Compiled:
    smallest = min(tried, key=lambda each: each.verdict.bytes_per_device)
    return smallest._replace(verdict=smallest.verdict.replace(is_the_smallest=True))


def _first_that_fits(config: RunConfig, shape: Architecture, target: Slice) -> Compiled:
    meter = PlanMeter(target.name, shape, 1)

    def compile_one(plan: StepPlan) -> Compiled:
        with meter.one():
            return compile_apart(config, shape, plan, target)

    tried = list(_until_one_fits(Candidates(config, shape, target).fastest_first(), compile_one))
    return tried[-1] if _has_margin(tried[-1].verdict) else _smallest(tried)


def _cheapest(config: RunConfig, shape: Architecture, target: Slice) -> Compiled:
    candidates = Candidates(config, shape, target)
    kinds = [*filter(None, candidates.faster())]  # those not yet begun, each expected to take one plan
    meter = PlanMeter(target.name, shape, 1 + len(kinds))

    def compile_one(plan: StepPlan) -> Compiled:
        with meter.one(others_left=len(kinds)):
            return compile_apart(config, shape, plan, target)

    tried: list[Compiled] = []
    is_settled = True
    try:
        for compiled in _until_one_fits(candidates.safe(), compile_one):
            tried.append(compiled)
    except HeadraceError as error:
        if not any(each.verdict.fits for each in tried):
            raise
        log.warning("%s", f"A plan that needs less memory is left out. {error}")
        is_settled = False
    safe_plan_has_margin = _has_margin(tried[-1].verdict)
    while kinds and safe_plan_has_margin:
        try:
            tried += _until_one_fits(kinds.pop(0), compile_one)
        except HeadraceError as error:
            log.warning("%s", f"A faster plan than remat_policy={SAFE_POLICY} is left out. {error}")
            is_settled = False
    meter.expect(0)
    if roomy := [each for each in tried if _has_margin(each.verdict)]:
        return min(roomy, key=lambda each: _price(each.verdict))._replace(is_settled=is_settled)
    return _smallest(tried)._replace(is_settled=is_settled)


def _only(config: RunConfig, shape: Architecture, plan: StepPlan, target: Slice) -> Compiled:
    with PlanMeter(target.name, shape, 1).one():
        return compile_apart(config, shape, plan, target)


def _as_the_settings_say(config: RunConfig, shape: Architecture, kept: StepPlan | None, target: Slice) -> Compiled:
    if not config.model.chooses_its_plan(target.has_gpus):
        return _only(config, shape, StepPlan.as_set(config), target)
    if kept:
        try:
            compiled = _only(config, shape, kept, target)
            compiled.verdict.require_fits()
            return compiled
        except HeadraceError as error:
            log.warning("%s", f"The run's plan no longer serves, so remat_policy=auto chooses again. {error}")
    return (_first_that_fits if target.has_gpus else _cheapest)(config, shape, target)


def compile_for_slice(
    config: RunConfig, shape: Architecture, kept: StepPlan | None = None, target: Slice | None = None
) -> Compiled:
    """`kept` is the plan of a run that is resumed, and `target` is by default what `accelerator_type` names.
    If the TPU compiler fails, it gets another try without our flags."""
    target = target or slice_of(config)
    try:
        return _as_the_settings_say(config, shape, kept, target)
    except HeadraceError as error:
        if isinstance(error, SettingsError) or target.has_gpus or without_default_flags(config) == config:
            raise
        compiled = _as_the_settings_say(without_default_flags(config), shape, kept, target)
        log.warning("%s", f"The default flags are left out, as with libtpu_flags=none. {error}")
        return Compiled(compiled.verdict.replace(default_flags=False), compiled.text, is_settled=False)
