"""The GPU's kernels and their check. cuDNN itself is stood in for."""

import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from configs.loader import load_config
from headrace import SettingsError
from tests.support.commands import metrics
from tests.support.cudnn import cpu_as_a_gpu
from tests.support.model import SHAPE
from tpu_jobs.model import attention
from tpu_jobs.model import fused_attention as fused
from tpu_jobs.model.kernel_check import errors_of, with_proven_kernel
from tpu_jobs.model.kernels import DOCUMENTS_AT_ONCE, kernel_for
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model

SLIDING = SHAPE.replace(sliding_window=4096, sliding_layers=(0,))


@pytest.fixture
def gpu():
    with cpu_as_a_gpu():
        yield


def random_segments(rng, rows, length):
    """From one document to one for each token, with any amount of padding."""
    borders = rng.random((rows, length)) < rng.choice([0, 0.05, 0.3, 1], (rows, 1))
    filled = rng.choice([0, length, *range(length)], (rows, 1))
    return np.where(np.arange(length) < filled, 1 + borders.cumsum(1) - borders[:, :1], 0).astype(np.int32)


def test_the_calls_name_each_document_once_and_cover_each_position_once():
    arguments = jax.jit(lambda segments, call: fused.packed_call(fused.document_numbers(segments), call))
    count = jax.jit(lambda segments: fused.count_calls(fused.document_numbers(segments)))
    most_calls = 0
    for seed in range(300):
        segments = random_segments(np.random.default_rng(seed), 3, 70)
        calls = [jax.device_get(arguments(segments, call)) for call in range(count(segments))]
        most_calls = max(most_calls, len(calls))
        assert (sum(call.is_covered_BxL for call in calls) == 1).all() and calls[-1].is_covered_BxL.any()
        for row, of_row in enumerate(segments):
            sizes = [len(list(run)) for _, run in itertools.groupby(of_row)]
            documents = list(zip(itertools.accumulate(sizes, initial=0), sizes))
            for number, (lengths, offsets, is_covered) in enumerate(calls):
                own = documents[number * DOCUMENTS_AT_ONCE :][:DOCUMENTS_AT_ONCE]
                unused = [-1] * (DOCUMENTS_AT_ONCE - len(own))
                assert lengths[row].tolist() == [size for _, size in own] + unused
                assert offsets[row].tolist() == [start for start, _ in own] + unused + [-1]
                assert np.flatnonzero(is_covered[row]).tolist() == [at + n for at, size in own for n in range(size)]
                assert lengths.dtype == offsets.dtype == np.int32
    assert most_calls == 5


def results(attend, window, arrays):
    output, backward = jax.vjp(lambda *qkv: attend(window, *qkv, None)[0], *arrays[:3])
    return [each.astype(jnp.float32) for each in (output, *backward(arrays[3]))]


def by_jax_s_own_attention(segments):
    def attend(window, q, k, v, _):
        how = {"is_causal": True, "scale": 1.0, "local_window_size": window and (window - 1, 0)}
        wide = (each.astype(jnp.float32).swapaxes(1, 2) for each in (q, k, v))
        mask = segments[:, None, :, None] == segments[:, None, None, :]
        return jax.nn.dot_product_attention(*wide, mask=mask, **how).swapaxes(1, 2).astype(q.dtype), None

    return attend


def assert_right(attend_within, window, seeds, dtype=jnp.bfloat16, tolerance=0.06):
    @jax.jit
    def both(segments, arrays):
        return [results(each(segments), window, arrays) for each in (attend_within, by_jax_s_own_attention)]

    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        arrays = [(0.6 * rng.standard_normal((4, heads, 70, 8))).astype(dtype) for heads in (4, 2, 2, 4)]
        for ours, theirs in zip(*both(random_segments(rng, 4, 70), arrays)):
            np.testing.assert_allclose(ours, theirs, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize(
    ("kernel", "window", "axes"),
    [
        ("cudnn_packed", None, (1, 1, 1)),
        ("cudnn_packed", 5, (1, 2, 2)),
        ("cudnn_masked", None, (1, 2, 2)),
        ("cudnn_masked", 5, (1, 1, 1)),
    ],
    ids=str,
)
def test_any_packed_rows_get_the_output_and_gradients_of_jax_s_own_attention(gpu, devices, kernel, window, axes):
    mesh = create_mesh(axes, devices[: math.prod(axes)])
    assert_right(lambda segments: fused.fused_attention(kernel, segments, mesh, "gpu"), window, seeds=12)


def test_rows_past_cudnn_s_32_bit_offsets_go_in_turns_and_one_such_row_is_refused(gpu, devices, monkeypatch):
    def attend_within(segments):
        return fused.fused_attention("cudnn_packed", segments, create_mesh((1, 1, 1), devices[:1]), "gpu")

    monkeypatch.setattr(fused, "_MOST_ELEMENTS", 3 * 4 * 70 * 8)
    assert_right(attend_within, None, seeds=2)
    monkeypatch.setattr(fused, "_MOST_ELEMENTS", 100)
    with pytest.raises(SettingsError, match="Lower max_target_length"):
        assert_right(attend_within, None, seeds=1)


def test_plain_attention_is_the_same_in_blocks_of_queries(monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 4 * 4 * 70 * 64)  # blocks of 16, and a short one
    assert_right(attention.xla_attention, 5, seeds=3, dtype=np.float32, tolerance=1e-5)


@pytest.mark.parametrize(
    ("device", "settings", "width", "kernel"),
    [
        (("gpu", "9.0"), [], 256, "cudnn_packed"),
        (("gpu", "10.0"), ["attention=flash"], 64, "cudnn_packed"),
        (("gpu", "8.9"), [], 128, "cudnn_masked"),
        (("gpu", "8.0"), ["attention=flash"], 256, "plain"),
        (("gpu", "8.0"), ["max_target_length=255"], 64, "plain"),
        (("gpu", "7.5"), ["attention=flash"], 64, "plain"),
        (("gpu", "gfx942"), [], 64, "plain"),
        (("gpu", "9.0"), ["attention=flash", "dtype=float32"], 64, "plain"),
        (("gpu", "9.0"), ["attention=dot_product"], 64, "plain"),
        (("gpu", "9.0"), [], 20, "plain"),
        (("cpu",), ["attention=flash"], 64, "plain"),
        (("tpu",), [], 128, "splash"),
        (("tpu",), ["max_target_length=100"], 128, "plain"),
    ],
    ids=str,
)
def test_each_device_gets_the_best_kernel_that_is_right_there(device, settings, width, kernel):
    assert kernel_for(load_config(settings), SHAPE.replace(head_dim=width), *device) == kernel


def on_one_device(devices, shape=SLIDING, kernel="cudnn_packed"):
    return Model(shape, create_mesh((1, 1, 1), devices[:1]), "bfloat16", kernel)


@pytest.mark.drill
@pytest.mark.parametrize(("kernel", "width"), [("cudnn_packed", 8), ("cudnn_packed", 256), ("cudnn_masked", 64)])
def test_a_sound_kernel_passes_its_check_with_room_for_rounding(gpu, devices, kernel, width):
    assert 0 < max(errors_of(on_one_device(devices, SLIDING.replace(head_dim=width), kernel)).values()) < 0.03


def changing_cudnn(change):
    def patch(monkeypatch, real=fused._cudnn):
        monkeypatch.setattr(fused, "_cudnn", lambda *qkv, **options: real(*change(*qkv), **options))

    return patch


def with_a_wider_window(monkeypatch, real=fused._one_call):
    monkeypatch.setattr(fused, "_one_call", lambda window, *others: real(window and window + 1, *others))


def with_late_borders(monkeypatch, real=fused.document_numbers):
    monkeypatch.setattr(fused, "document_numbers", lambda ids: real(jnp.concatenate([ids[:, :1], ids[:, :-1]], 1)))


FAULTS = {
    "a window that is one too wide": (with_a_wider_window, "differs from plain attention's"),
    "borders that are one late": (with_late_borders, "differs from plain attention's"),
    "only the first call": (lambda patch: patch.setattr(fused, "count_calls", lambda _: 1), "is not finite"),
    "a right output with a wrong gradient": (
        changing_cudnn(lambda q, k, v, mask: (q, 0.5 * k + jax.lax.stop_gradient(0.5 * k), v, mask)),
        "the keys' gradient differs",
    ),
    "a call that JAX refuses": (changing_cudnn(lambda q, k, v, mask: (q, k, v[0], mask)), "does not run here"),
}
if jax.__version_info__ < (0, 11, 1):
    FAULTS["this JAX's own offsets for grouped keys"] = (
        changing_cudnn(lambda q, k, v, mask: (q, k[:, :, ::2], v[:, :, ::2], mask)),
        "failed its check",
    )


@pytest.mark.drill
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_catches(gpu, devices, monkeypatch, fault):
    breaking, words = FAULTS[fault]
    breaking(monkeypatch)
    model, check = with_proven_kernel(on_one_device(devices))
    assert (model.kernel, check.kernel, model.remat_policy) == ("plain", "plain", "full") and words in check.problem


def test_a_kernel_that_an_attempt_died_with_is_not_called_again(gpu, devices, monkeypatch):
    monkeypatch.setattr("tpu_jobs.model.kernel_check.errors_of", lambda model: pytest.fail("It would die again."))
    model, check = with_proven_kernel(on_one_device(devices), has_failed=True)
    assert model.kernel == "plain" and "last attempt died" in check.problem


@pytest.mark.drill
def test_a_job_trains_with_its_proven_kernel_and_else_with_plain_attention_and_says_so(gpu, train, monkeypatch):
    def run(name, **settings):
        done = train(run_name=name, dtype="bfloat16", eval_split="validation", steps=40, **settings)
        folder = done.ok()["run_dir"]
        with open(f"{folder}/run.json") as record:
            return done, json.load(record)["attention"], metrics(folder, "loss")

    plain, _, expected = run("plain", attention="dot_product")
    done, recorded, losses = run("fused", remat_policy="minimal", gradient_accumulation_steps=2)
    assert recorded == {"kernel": "cudnn_packed", "problem": ""} and "agrees with plain attention" in done.stderr
    assert done.ok()["stages"]["train"]["attention"] == "cudnn_packed"
    assert losses == pytest.approx(expected, rel=2e-3) and losses != expected and losses[-1] < losses[0] - 0.5
    assert done.ok()["eval_loss"] == pytest.approx(plain.ok()["eval_loss"], rel=2e-3)

    with_late_borders(monkeypatch)
    done, recorded, losses = run("broken")
    assert recorded["kernel"] == done.ok()["stages"]["train"]["attention"] == "plain"
    assert "failed its check" in recorded["problem"] and recorded["problem"] in done.stderr
    with open(f"{done.ok()['run_dir']}/report.html") as report:
        assert "failed its check" in report.read()
    assert losses == pytest.approx(expected, rel=1e-3)
