import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec

from tpu_jobs.compiling.cost import UnreadableProgramError, cost_of
from tpu_jobs.model.mesh import create_mesh


def estimate(cycles):
    return f'backend_config={{"flag_configs":[],"window_config":{{"estimated_cycles":"{cycles}"}}}}'


# Written by hand, in the spelling that published dumps of the TPU compiler show.
TPU_TEXT = f"""HloModule jit__train, is_scheduled=true

%add (a: bf16[], b: bf16[]) -> bf16[] {{
  %a = bf16[]{{:T(256)}} parameter(0)
  %b = bf16[]{{:T(256)}} parameter(1)
  ROOT %sum = bf16[]{{:T(256)}} add(%a, %b)
}}

%fused_computation (p: bf16[8,128]) -> bf16[8,128] {{
  %p = bf16[8,128]{{1,0:T(8,128)(2,1)}} parameter(0)
  ROOT %convolution = bf16[8,128]{{1,0:T(8,128)(2,1)}} convolution(%p, %p), dim_labels=bf_io->bf, {estimate(999)}
}}

%all-reduce-scatter (whole: bf16[32,128]) -> bf16[8,128] {{
  %whole = bf16[32,128]{{1,0:T(8,128)(2,1)}} parameter(0)
  %all-reduce = bf16[32,128]{{1,0:T(8,128)(2,1)}} all-reduce(%whole), replica_groups={{{{0,1,2,3}}}}, to_apply=%add
  ROOT %part = bf16[8,128]{{1,0:T(8,128)(2,1)}} dynamic-slice(%all-reduce), dynamic_slice_sizes={{8,128}}
}}

%async_collective_fusion.1 (q: bf16[8,128]) -> bf16[32,128] {{
  %q = bf16[8,128]{{1,0:T(8,128)(2,1)}} parameter(0)
  ROOT %all-gather.1 = bf16[32,128]{{1,0:T(8,128)(2,1)}} all-gather(%q), dimensions={{0}}
}}

%body (state: (s32[], bf16[8,128])) -> (s32[], bf16[8,128]) {{
  %state = (s32[]{{:T(128)}}, bf16[8,128]{{1,0:T(8,128)(2,1)}}) parameter(0)
  %x = bf16[8,128]{{1,0:T(8,128)(2,1)S(1)}} get-tuple-element(%state), index=1
  %start = (bf16[8,128]{{1,0:T(8,128)(2,1)}}, bf16[32,128]{{1,0:T(8,128)(2,1)}}) all-gather-start(%x), dimensions={{0}}
  %done = bf16[32,128]{{1,0:T(8,128)(2,1)}} all-gather-done(%start)
  %fusion.1 = bf16[8,128]{{1,0:T(8,128)(2,1)}} fusion(%x), kind=kOutput, calls=%fused_computation, {estimate(100)}
  %fusion.2 = bf16[8,128]{{1,0:T(8,128)(2,1)}} fusion(%done), kind=kCustom, calls=%all-reduce-scatter
  %fusion.3 = bf16[32,128]{{1,0:T(8,128)(2,1)}} fusion(%x), kind=kCustom, calls=%async_collective_fusion.1
  ROOT %next = (s32[]{{:T(128)}}, bf16[8,128]{{1,0:T(8,128)(2,1)}}) tuple(%state, %fusion.2)
}}

%condition (seen: (s32[], bf16[8,128])) -> pred[] {{
  %limit = s32[]{{:T(128)}} constant(16)
  %seen = (s32[]{{:T(128)}}, bf16[8,128]{{1,0:T(8,128)(2,1)}}) parameter(0)
  %count = s32[]{{:T(128)}} get-tuple-element(%seen), index=0
  ROOT %lt = pred[]{{:T(512)}} compare(%count, %limit), direction=LT
}}

ENTRY %main (first: (s32[], bf16[8,128])) -> bf16[8,128] {{
  %first = (s32[]{{:T(128)}}, bf16[8,128]{{1,0:T(8,128)(2,1)}}) parameter(0)
  %while = (s32[]{{:T(128)}}, /*index=1*/bf16[8,128]{{1,0:T(8,128)}}) while(%first), condition=%condition, body=%body
  ROOT %copy = bf16[8,128]{{0,1:T(8,128)(2,1)}} copy(%while), {estimate(7)}
}}
"""


def test_a_fusion_and_a_collective_count_once_for_each_trip():
    cost = cost_of(TPU_TEXT)
    assert cost.cycles == {"fusion bf16[8,128]": 1600, "copy bf16[8,128]": 7}
    assert cost.collective_bytes == {"all-gather-done bf16[32,128]": 16 * 8192, "all-reduce bf16[32,128]": 16 * 8192}


@pytest.mark.parametrize("text", [TPU_TEXT.replace("constant(16)", "parameter(1)"), "no program"])
def test_a_loop_of_unknown_length_is_never_taken_for_one_trip(text):
    with pytest.raises(UnreadableProgramError):
        cost_of(text)


@pytest.mark.parametrize("trips_are_noted", [True, False])
def test_nested_loops_of_a_real_program_are_multiplied_out(devices, trips_are_noted):
    def layer(x, _):
        whole = jax.lax.all_gather(jnp.sin(x), "fsdp", tiled=True)
        return jax.lax.psum_scatter(jnp.cos(whole), "fsdp", tiled=True), None

    def step(x):
        return jax.lax.scan(lambda x, _: jax.lax.scan(layer, x, length=5), x, length=3)[0]

    rows = PartitionSpec("fsdp")
    program = jax.jit(jax.shard_map(step, mesh=create_mesh((1, 4, 1), devices), in_specs=rows, out_specs=rows))
    text = program.lower(jnp.zeros((8, 100))).compile().as_text()
    cost = cost_of(text if trips_are_noted else text.replace("known_trip_count", "other"))
    assert cost.collective_bytes.total() == 3 * 5 * 2 * (8 * 100 * 4) and not cost.cycles


@pytest.mark.parametrize(
    ("groups", "moved"), [("{{0},{1}}", 0), ("[2,1]<=[2]", 0), ("{{0,1}}", 32), ("[1,2]<=[2]", 32)]
)
def test_a_collective_among_one_device_moves_nothing(groups, moved):
    lines = ["%x = f32[8]{0} parameter(0)", f"ROOT %sum = f32[8]{{0}} all-reduce(%x), replica_groups={groups}"]
    text = "ENTRY %main (x: f32[8]) -> f32[8] {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
    assert cost_of(text).collective_bytes.total() == moved
