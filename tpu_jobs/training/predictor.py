"""Likelihoods and continuations of many token sequences. Every host passes the same ones, and gets the same answers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.attention import cached_attention, xla_attention
from tpu_jobs.model.decoder import Decoder, Runtime
from tpu_jobs.model.mesh import replicated
from tpu_jobs.model.weights import Weights
from tpu_jobs.protocol.host import Host

_SHORTEST = 32  # rows are padded to this times a power of two, so that few shapes are compiled
_LONG_STEP = 1024  # or to a multiple of this, since attention grows with the square
_TOKENS_A_DEVICE, _MOST_ROWS_A_DEVICE = 4096, 16


class Continuing(NamedTuple):
    most_tokens: int
    temperature: float
    is_finished: Callable[[list[int]], bool]


def _padded_length(length: int) -> int:
    return min(max(_SHORTEST, 1 << (length - 1).bit_length()), -(-length // _LONG_STEP) * _LONG_STEP)


class Predictor:
    def __init__(self, shape: Architecture, runtime: Runtime, weights: Weights, vocab_size: int, host: Host) -> None:
        self._shape, self._runtime, self._weights, self._vocab_size, self._host = (
            shape,
            runtime,
            weights,
            vocab_size,
            host,
        )
        everywhere = replicated(runtime.mesh)
        self._scores = jax.jit(self._target_scores, out_shardings=everywhere)
        self._next = jax.jit(self._next_logits, out_shardings=(everywhere, None), donate_argnums=4, static_argnums=5)

    def _batches(self, lengths: Sequence[int], extra: int = 0) -> Iterator[tuple[list[int], int, int]]:
        """The members of each batch, and its rows and length."""
        order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
        while order:
            length = _padded_length(lengths[order[0]])
            rows = min(max(_TOKENS_A_DEVICE // (length + extra), 1), _MOST_ROWS_A_DEVICE) * self._runtime.mesh.size
            yield order[:rows], rows, length
            del order[:rows]
            self._host.on_progress(len(lengths) - len(order), len(lengths))

    def _target_scores(self, weights: Weights, inputs_BxL: jax.Array, targets_BxL: jax.Array) -> Any:
        model, (rows, length) = Decoder(self._shape, self._runtime, weights), inputs_BxL.shape
        hidden_BxLxD, _ = model(inputs_BxL, jnp.indices((rows, length))[1], xla_attention(jnp.ones_like(inputs_BxL)))

        def of_slice(part: Any) -> Any:  # a few positions at a time, since all logits at once may not fit
            log_p = jax.nn.log_softmax(model.logits(part[0]))
            return jnp.take_along_axis(log_p, part[1][..., None], -1)[..., 0], log_p.argmax(-1) == part[1]

        slices = [x.reshape(rows, -1, _SHORTEST, *x.shape[2:]).swapaxes(0, 1) for x in (hidden_BxLxD, targets_BxL)]
        return [each.swapaxes(0, 1).reshape(rows, length) for each in jax.lax.map(of_slice, slices)]

    def likelihoods(self, sequences: Sequence[list[int]], scored: Sequence[int]) -> list[tuple[float, bool]]:
        """The log-probability of each sequence's last `scored` tokens, and whether each of them is the likeliest."""
        answers = {}
        for members, rows, length in self._batches([len(each) - 1 for each in sequences]):
            tokens = np.zeros((rows, length + 1), np.int32)
            for row, at in enumerate(members):
                tokens[row, : len(sequences[at])] = sequences[at]
            log_p, greedy = jax.device_get(self._scores(self._weights, tokens[:, :-1], tokens[:, 1:]))
            for row, at in enumerate(members):
                place = row, slice(len(sequences[at]) - 1 - scored[at], len(sequences[at]) - 1)
                answers[at] = float(log_p[place].sum(dtype=np.float64)), bool(greedy[place].all())
        return [answers[at] for at in range(len(sequences))]

    def _next_logits(
        self, weights: Weights, tokens_BxL: Any, start: Any, padding_B: Any, caches: Any, room: int
    ) -> Any:
        model, shape = Decoder(self._shape, self._runtime, weights), self._shape
        sizes = shape.base_num_decoder_layers, len(tokens_BxL), shape.base_num_kv_heads, room, shape.head_dim
        caches = caches or (jnp.zeros(sizes, self._runtime.dtype),) * 2
        positions_BxL = jnp.maximum(start + jnp.arange(tokens_BxL.shape[1]) - padding_B[:, None], 0)
        hidden_BxLxD, caches = model(tokens_BxL, positions_BxL, cached_attention(start, padding_B), caches)
        return model.logits(hidden_BxLxD[:, -1:])[:, 0, : self._vocab_size], caches

    def _continue_batch(self, prompts: list[list[int]], rows: int, length: int, how: Continuing) -> list[list[int]]:
        tokens, padding = np.zeros((rows, length), np.int32), np.zeros(rows, np.int32)
        for row, prompt in enumerate(prompts):  # on the left, so that all rows go on at the same place
            padding[row] = length - len(prompt)
            tokens[row, padding[row] :] = prompt
        new: list[list[int]] = [[] for _ in prompts]
        live, start, caches, noise = [*range(len(prompts))], 0, None, np.random.default_rng(prompts[0])
        while live and len(new[live[0]]) < how.most_tokens:
            logits, caches = self._next(self._weights, tokens, start, padding, caches, length + how.most_tokens)
            logits = np.asarray(logits) + (how.temperature * noise.gumbel(size=logits.shape) if how.temperature else 0)
            start, tokens = start + tokens.shape[1], logits.argmax(-1).astype(np.int32)[:, None]
            for row in live:
                new[row].append(int(tokens[row, 0]))
            live = [row for row in live if not how.is_finished(new[row])]
        return new

    def continuations(self, prompts: Sequence[list[int]], how: Continuing) -> list[list[int]]:
        answers: dict[int, list[int]] = {}
        for members, rows, length in self._batches([*map(len, prompts)], how.most_tokens):
            answers |= zip(
                members, self._continue_batch([prompts[at] for at in members], rows, length, how), strict=True
            )
        return [answers[at] for at in range(len(prompts))]
