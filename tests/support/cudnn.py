"""Stands in for cuDNN's attention on the CPU, beneath JAX's own code that prepares its arguments.

It follows cuDNN's manual. With ragged offsets, each sequence starts so many elements into a tensor's memory. Nothing
is written outside the sequences, which here leaves NaN. Products take 16-bit operands, and sum in float32.
"""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from tpu_jobs.model.model import Model


def _one_sequence(q, k, v, bias, window, scale, saved):
    """The arrays are [position, head, width]. With `saved`, the output and its gradient, it goes backward."""

    def narrow(array):
        return array.astype(q.dtype).astype(np.float32)

    group = q.shape[1] // k.shape[1]
    wide_q, wide_k, wide_v = narrow(q), narrow(k).repeat(group, 1), narrow(v).repeat(group, 1)
    distance = np.arange(len(q))[:, None] - np.arange(len(k))
    scores = scale * wide_q.swapaxes(0, 1) @ wide_k.transpose(1, 2, 0) + bias
    scores = np.where((distance >= 0) & (distance < (window or len(k))), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    if not saved:
        return [(narrow(weights) @ wide_v.swapaxes(0, 1)).swapaxes(0, 1)]
    output, gradient = (narrow(each).swapaxes(0, 1) for each in saved)
    of_weights = gradient @ wide_v.transpose(1, 2, 0)
    of_scores = narrow(scale * weights * (of_weights - (output * gradient).sum(-1, keepdims=True)))
    of_keys, of_values = of_scores.mT @ wide_q.swapaxes(0, 1), narrow(weights).mT @ gradient
    summed = [each.reshape(-1, group, *each.shape[1:]).sum(1) for each in (of_keys, of_values)]
    return [each.swapaxes(0, 1) for each in (of_scores @ wide_k.swapaxes(0, 1), *summed)]


def _sequence_in(tensor, offset, length):
    size = tensor[0, 0].size
    return tensor.reshape(-1)[offset : offset + length * size].reshape(-1, *tensor.shape[2:])


def _kernel(window, scale, q, k, v, bias, lengths, q_offsets, kv_offsets, *saved):
    q, k, v, bias, *saved = map(np.asarray, (q, k, v, bias, *saved))
    results = [np.full(each.shape, np.nan, q.dtype) for each in ((q, k, v) if saved else (q,))]
    if not lengths.size:
        rows = np.arange(len(q))
        lengths, q_offsets, kv_offsets = np.full(len(q), q.shape[1]), rows * q[0].size, rows * k[0].size
    for number, length in enumerate(np.ravel(lengths)):
        of_q, of_kv = np.ravel(q_offsets)[number], np.ravel(kv_offsets)[number]
        starts = of_q, of_kv, of_kv
        qkv = [_sequence_in(each, start, length) for each, start in zip((q, k, v), starts)]
        if length and len(qkv[1]) == length:  # past the tensor's end, a GPU would read whatever lies there
            added = bias[number].astype(np.float32) if bias.size else 0
            found = _one_sequence(*qkv, added, window, scale, [_sequence_in(each, of_q, length) for each in saved])
            for result, start, values in zip(results, starts, found):
                _sequence_in(result, start, length)[:] = values
    return results


def _lowering(context, *operands, is_backward, **options):
    assert options["layout"] == cudnn.AttentionLayout.BTNH.value and "CAUSAL" in options["mask_type"].name

    def call(q, k, v, bias, *others):
        lengths, _, q_offsets, kv_offsets = cudnn._fix_seqlen_offsets(*others[:4], q, k)
        saved = others[7:9] if is_backward else ()
        kernel = functools.partial(_kernel, options["sliding_window_length"], options["scale"])
        like = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in ((q, k, v) if is_backward else (q,))]
        results = jax.pure_callback(kernel, like, q, k, v, bias, lengths, q_offsets, kv_offsets, *saved)
        return [*results, *(jax.numpy.zeros(each.shape, each.dtype) for each in context.avals_out[len(results) :])]

    return mlir.lower_fun(call, multiple_results=True)(context, *operands)


for _backward, _primitive in enumerate(
    [cudnn._dot_product_attention_fwd_p_wrapper, cudnn._dot_product_attention_bwd_p_wrapper]
):
    mlir.register_lowering(_primitive, functools.partial(_lowering, is_backward=_backward), platform="cpu")


@contextlib.contextmanager
def cpu_as_a_gpu(capability="9.0"):
    """Models then take the paths that they take on such a card."""
    with (
        mock.patch.object(Model, "platform", "gpu"),
        mock.patch.object(Model, "capability", capability),
        mock.patch.object(cudnn, "check_cudnn_version", lambda: 91200),
        mock.patch.object(cudnn, "check_compute_capability", lambda least: float(capability) >= float(least)),
    ):
        yield
