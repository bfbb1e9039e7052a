"""Asks a model for likelihoods and continuations, for `generate`, a run's sample, rehearsal and lm-eval's tasks.

Every host passes the same sequences, and gets the same answers. B rows, L positions, D width, V vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace.chat.encoder import ChatEncoder
from headrace.chat.template import RefusedError
from headrace.errors import SettingsError
from headrace.formats.conversations import Message
from headrace.meter import Meter
from headrace.tokenizers.tokenizer import Tokenizer, end_ids_of
from tpu_jobs.model.attention import Cache, cached_attention, xla_attention
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.mesh import replicated
from tpu_jobs.model.model import Model, Weights

_SHORTEST = 32  # rows are padded to this times a power of two, so that few shapes are compiled
_LONG_STEP = 1024  # or to a multiple of this, since attention grows with the square
# The most tokens and rows of a batch on each device. Each sampled token reads all weights, however few rows there are.
_SCORED, _SAMPLED = (4096, 16), (8192, 64)
_SHARED_STEPS = 8  # the start that prompts share is a multiple of this part of a row, so that few shapes are compiled
_TOKENS_AT_ONCE = 8  # the devices sample so many before the host looks for a stop string


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0  # of the first prompt; each next one has the next


class Continuation(NamedTuple):
    prompt_ids: list[int]
    new_ids: list[int]  # ends with its end token if the model ended the document or the turn
    text: str


class _Rows(NamedTuple):
    """Prompts are padded on the left, so that all rows write to the same place of the cache."""

    padding_B: jax.Array
    seeds_B: jax.Array
    end_ids: jax.Array


class _Sampled(NamedTuple):
    last_B: jax.Array  # sampled, and not yet in the cache
    live_B: jax.Array
    place: jax.Array  # in the cache, where the next tokens go
    caches: Cache


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _read(
    decoder: Decoder, tokens_BxL: jax.Array, place: jax.Array, padding_B: jax.Array, caches: Cache
) -> tuple[jax.Array, jax.Array, Cache]:
    """The tokens' last hidden states and positions, and the caches with them at `place`."""
    positions_BxL = jnp.maximum(place + jnp.arange(tokens_BxL.shape[1]) - padding_B[:, None], 0)
    hidden_BxLxD, added = decoder(tokens_BxL, positions_BxL, cached_attention(place, padding_B), caches)
    caches = jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, place, 3), caches, added)
    return hidden_BxLxD, positions_BxL, caches


def continuation_text(tokenizer: Tokenizer, prompt_ids: list[int], new_ids: list[int]) -> str:
    """Decoded together with the prompt, or a tokenizer that drops a leading space would join two words."""
    before, whole = tokenizer.decode(prompt_ids), tokenizer.decode(prompt_ids + new_ids)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new_ids)


class Predictor:
    def __init__(
        self,
        model: Model,
        weights: Weights,
        tokenizer: Tokenizer,
        on_progress: Callable[[int, int], None] = lambda done, sequences: None,
    ) -> None:
        self.tokenizer = tokenizer
        self._model = model
        self._weights = weights
        self._on_progress = on_progress
        everywhere = replicated(model.mesh)
        sampled = everywhere, _Sampled(everywhere, everywhere, everywhere, None)  # type: ignore[arg-type]
        self._score = jax.jit(self._target_scores, out_shardings=everywhere)
        self._begin = jax.jit(self._first_tokens, out_shardings=sampled, static_argnums=(3, 4, 5))
        self._go_on = jax.jit(self._more_tokens, out_shardings=sampled, static_argnums=3, donate_argnums=2)

    def _batches(self, lengths: Sequence[int], extra: int = 0) -> Iterator[tuple[list[int], int, int]]:
        """The members of each batch, and its rows and length."""
        most_tokens, most_rows = _SAMPLED if extra else _SCORED
        order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
        while order:
            longest = lengths[order[0]]
            length = min(max(_SHORTEST, _power_of_two(longest)), -(-longest // _LONG_STEP) * _LONG_STEP)
            rows_a_device = min(max(most_tokens // (length + extra), 1), most_rows)
            rows = min(rows_a_device * self._model.mesh.size, _power_of_two(len(lengths)))
            yield order[:rows], rows, length
            del order[:rows]
            self._on_progress(len(lengths) - len(order), len(lengths))

    def _target_scores(self, weights: Weights, tokens: jax.Array, lengths_B: jax.Array) -> list[jax.Array]:
        decoder, inputs_BxL, targets_BxL = Decoder(self._model, weights), tokens[:, :-1], tokens[:, 1:]
        rows, length = inputs_BxL.shape
        attend = xla_attention(jnp.ones_like(inputs_BxL), self._model.mesh.size)
        # A dynamic RoPE goes by a text's length, to which padding must not add.
        positions_BxL = jnp.where(jnp.arange(length) < lengths_B[:, None], jnp.arange(length), 0)
        hidden_BxLxD, _ = decoder(inputs_BxL, positions_BxL, attend)

        def of_slice(part: list[jax.Array]) -> tuple[jax.Array, jax.Array]:  # all logits at once may not fit
            hidden, targets = part
            log_p = jax.nn.log_softmax(decoder.logits(hidden))
            return jnp.take_along_axis(log_p, targets[..., None], -1)[..., 0], log_p.argmax(-1) == targets

        slices = [x.reshape(rows, -1, _SHORTEST, *x.shape[2:]).swapaxes(0, 1) for x in (hidden_BxLxD, targets_BxL)]
        return [each.swapaxes(0, 1).reshape(rows, length) for each in jax.lax.map(of_slice, slices)]

    def likelihoods(self, sequences: Sequence[list[int]], scored: Sequence[int]) -> list[tuple[float, bool]]:
        """The log-probability of each sequence's last `scored` tokens, and whether each of them is the likeliest."""
        answers = {}
        for members, rows, length in self._batches([len(each) - 1 for each in sequences]):
            tokens, lengths = np.zeros((rows, length + 1), np.int32), np.zeros(rows, np.int32)
            for row, at in enumerate(members):
                tokens[row, : len(sequences[at])], lengths[row] = sequences[at], len(sequences[at]) - 1
            log_p, greedy = jax.device_get(self._score(self._weights, tokens, lengths))
            for row, at in enumerate(members):
                place = row, slice(len(sequences[at]) - 1 - scored[at], len(sequences[at]) - 1)
                answers[at] = float(log_p[place].sum(dtype=np.float64)), bool(greedy[place].all())
        return [answers[at] for at in range(len(sequences))]

    def _sample(
        self, weights: Weights, rows: _Rows, so_far: _Sampled, tokens_BxL: jax.Array, temperature: float
    ) -> _Sampled:
        """Puts the tokens into the cache, and samples one more for each row."""
        decoder, length = Decoder(self._model, weights), tokens_BxL.shape[1]
        hidden_BxLxD, positions_BxL, caches = _read(decoder, tokens_BxL, so_far.place, rows.padding_B, so_far.caches)
        logits_BxV = decoder.logits(hidden_BxLxD[:, -1:])[:, 0, : self.tokenizer.vocab_size]  # the rest is padding

        def draw(seed: jax.Array, position: jax.Array, logits_V: jax.Array) -> jax.Array:
            return jax.random.categorical(jax.random.fold_in(jax.random.key(seed), position), logits_V / temperature)

        next_B = jax.vmap(draw)(rows.seeds_B, positions_BxL[:, 0], logits_BxV) if temperature else logits_BxV.argmax(-1)
        return _Sampled(next_B, so_far.live_B & ~jnp.isin(next_B, rows.end_ids), so_far.place + length, caches)

    def _first_tokens(
        self, weights: Weights, rows: _Rows, prompts_BxL: jax.Array, temperature: float, room: int, shared: int
    ) -> tuple[jax.Array, _Sampled]:
        """The first `shared` places are computed for the longest row alone, which is the first."""
        shape, (count, length) = self._model.shape, prompts_BxL.shape
        sizes = shape.base_num_decoder_layers, 1 if shared else count, shape.base_num_kv_heads, room, shape.head_dim
        caches: Cache = (jnp.zeros(sizes, self._model.dtype),) * 2
        if shared:
            padding_1 = rows.padding_B[:1]
            *_, caches = _read(Decoder(self._model, weights), prompts_BxL[:1, :shared], jnp.int32(0), padding_1, caches)
            places_BxS = jnp.maximum(jnp.arange(room) - (rows.padding_B - padding_1)[:, None], 0)
            caches = jax.tree.map(lambda each: each[:, 0][:, :, places_BxS].swapaxes(1, 2), caches)
        start = _Sampled(prompts_BxL[:, 0], rows.padding_B < length, jnp.int32(shared), caches)
        sampled = self._sample(weights, rows, start, prompts_BxL[:, shared:], temperature)
        return sampled.last_B[:, None], sampled

    def _shared_places(self, prompts: Sequence[list[int]], length: int) -> int:
        """Padding, and a start that all have in common, such as a system message or a task's examples."""
        scaling = self._model.shape.rope_scaling
        if len(prompts) == 1 or (scaling and scaling.rope_type == "dynamic"):  # whose keys depend on a row's length
            return 0
        first, last = min(prompts), max(prompts)
        common = next((at for at, each in enumerate(first) if each != last[at]), len(first))
        step = length // _SHARED_STEPS
        return min(length - len(prompts[0]) + common, length - 1) // step * step

    def _more_tokens(
        self, weights: Weights, rows: _Rows, start: _Sampled, temperature: float, count: jax.Array
    ) -> tuple[jax.Array, _Sampled]:
        """Up to `count` for each row, but no more once all rows have ended."""

        def is_unfinished(loop: tuple[jax.Array, _Sampled]) -> jax.Array:
            return loop[1].live_B.any() & (loop[1].place - start.place < count)

        def one_more(loop: tuple[jax.Array, _Sampled]) -> tuple[jax.Array, _Sampled]:
            new, so_far = loop
            sampled = self._sample(weights, rows, so_far, so_far.last_B[:, None], temperature)
            return new.at[:, so_far.place - start.place].set(sampled.last_B), sampled

        nothing = jnp.zeros((len(start.last_B), _TOKENS_AT_ONCE), jnp.int32)
        return jax.lax.while_loop(is_unfinished, one_more, (nothing, start))

    def continuations(
        self,
        prompts: Sequence[list[int]],
        how: Sampling,
        end_ids: set[int],
        has_ended: Callable[[list[int]], bool] = lambda new: False,
    ) -> list[list[int]]:
        """Each ends with the first of `end_ids`, or with the token that makes `has_ended` true."""
        answers: list[list[int]] = [[] for _ in prompts]
        if not how.max_tokens:
            return answers
        meter = Meter("sampling", len(prompts) * how.max_tokens, "tokens")

        def goes_on_after(tokens: list[int], answer: list[int]) -> bool:
            for token in tokens:
                answer.append(token)
                meter.add(1)
                if token in end_ids or len(answer) >= how.max_tokens or has_ended(answer):
                    return False
            return True

        for members, count, length in self._batches([*map(len, prompts)], how.max_tokens):
            tokens = np.zeros((count, length), np.int32)
            padding, seeds = np.full(count, length, np.int32), np.zeros(count, np.uint32)
            for row, at in enumerate(members):
                padding[row], seeds[row] = length - len(prompts[at]), how.seed + at
                tokens[row, padding[row] :] = prompts[at]
            rows = _Rows._make([padding, seeds, np.array(sorted(end_ids), np.int32)])
            shared = self._shared_places([prompts[at] for at in members], length)
            new, sampled = self._begin(self._weights, rows, tokens, how.temperature, length + how.max_tokens, shared)
            live = dict(enumerate(answers[at] for at in members))
            while True:
                by_row = np.asarray(new).tolist()
                live = {row: answer for row, answer in live.items() if goes_on_after(by_row[row], answer)}
                if not live:
                    break
                wanted = min(how.max_tokens - len(next(iter(live.values()))), _TOKENS_AT_ONCE)
                new, sampled = self._go_on(self._weights, rows, sampled, how.temperature, wanted)
        return answers

    def continue_text(self, prompt: str, how: Sampling, add_bos: bool) -> Continuation:
        bos = [self.tokenizer.bos_id] if add_bos and self.tokenizer.bos_id is not None else []
        prompt_ids = bos + self.tokenizer.encode(prompt)
        if not prompt_ids:
            raise SettingsError("This model was trained without BOS, so it needs a prompt that is not empty.")
        (new_ids,) = self.continuations([prompt_ids], how, end_ids_of(self.tokenizer))
        return Continuation(prompt_ids, new_ids, continuation_text(self.tokenizer, prompt_ids, new_ids))

    def answers(self, conversations: Sequence[list[Message]], how: Sampling) -> list[Continuation]:
        """The assistant's next turn in each."""
        encoder = ChatEncoder(self.tokenizer)
        try:
            prompts = [encoder.prompt(messages) for messages in conversations]
        except RefusedError as error:
            raise SettingsError(f"This prompt cannot be used: {error}") from error

        def ends_on_plain_text(new: list[int]) -> bool:
            return encoder.end_id is None and encoder.ending in encoder.decode(new)

        answers = []
        for prompt, new in zip(
            prompts, self.continuations(prompts, how, encoder.end_ids, ends_on_plain_text), strict=True
        ):
            text = continuation_text(self.tokenizer, prompt, new[:-1] if new[-1] in encoder.end_ids else new)
            answers.append(Continuation(prompt, new, text.partition(encoder.ending)[0]))
        return answers
