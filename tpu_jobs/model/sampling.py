"""Continues a prompt, one token at a time, with a key-value cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace.chat.encoder import ChatEncoder
from headrace.chat.template import RefusedError
from headrace.errors import SettingsError
from headrace.formats.conversations import Message
from headrace.meter import Meter, is_heard
from headrace.tokenizers.tokenizer import Tokenizer, chat_of
from tpu_jobs.model.architecture import Architecture
from tpu_jobs.model.attention import cached_attention
from tpu_jobs.model.decoder import Decoder, Runtime
from tpu_jobs.model.mesh import replicated
from tpu_jobs.model.weights import Weights


class Continuation(NamedTuple):
    prompt_ids: list[int]
    new_ids: list[int]  # ends with its end token if the model ended the document or the turn
    text: str


def continuation_text(tokenizer: Tokenizer, prompt_ids: list[int], new_ids: list[int]) -> str:
    """Decoded together with the prompt, or a tokenizer that drops a leading space would join two words."""
    before, whole = tokenizer.decode(prompt_ids), tokenizer.decode(prompt_ids + new_ids)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new_ids)


class Sampler(NamedTuple):
    shape: Architecture
    runtime: Runtime
    tokenizer: Tokenizer
    add_bos: bool

    def _sample(
        self, weights: Weights, prompt_L: jax.Array, most: int, temperature: float, seed: int, ends: Any
    ) -> Any:
        model, shape = Decoder(self.shape, self.runtime, weights), self.shape
        meter = Meter("sampling", most, "tokens")

        def next_token(tokens_L: jax.Array, start: Any, caches: Any) -> tuple[jax.Array, Any]:
            positions_L = start + jnp.arange(len(tokens_L))
            hidden, caches = model(tokens_L[None], positions_L[None], cached_attention(start), caches)
            logits_V = model.logits(hidden[:, -1:])[0, 0, : self.tokenizer.vocab_size]  # the rest is padding
            if not temperature:
                return jnp.argmax(logits_V), caches
            key = jax.random.fold_in(jax.random.key(seed), start)
            return jax.random.categorical(key, logits_V / temperature), caches

        def extend(loop: Any) -> Any:
            count, new, caches = loop
            token, caches = next_token(new[count - 1][None], len(prompt_L) + count - 1, caches)
            if is_heard():
                jax.debug.callback(lambda done, _: meter.reach(int(done)), count + 1, token)
            return count + 1, new.at[count].set(token), caches

        sizes = (shape.base_num_decoder_layers, 1, shape.base_num_kv_heads, len(prompt_L) + most, shape.head_dim)
        first, caches = next_token(prompt_L, 0, (jnp.zeros(sizes, self.runtime.dtype),) * 2)
        start = 1, jnp.zeros(most, jnp.int32).at[0].set(first), caches
        return jax.lax.while_loop(lambda loop: (loop[0] < most) & (loop[1][loop[0] - 1] != ends).all(), extend, start)[
            :2
        ]

    def _new_ids(self, weights: Weights, prompt_ids: list[int], how: tuple[int, float, int], *ends: int) -> list[int]:
        sample = jax.jit(self._sample, static_argnums=(2, 3, 4), out_shardings=replicated(self.runtime.mesh))
        count, new = jax.device_get(sample(weights, np.array(prompt_ids, np.int32), *how, np.array(ends, np.int32)))
        return list(new[:count].tolist())

    @property
    def _end_ids(self) -> list[int]:
        return [id for id in (self.tokenizer.eos_id, *chat_of(self.tokenizer).stop_ids) if id is not None]

    def continue_text(
        self, weights: Weights, prompt: str, max_tokens: int, temperature: float, seed: int = 0
    ) -> Continuation:
        """A temperature of 0 is greedy."""
        bos = [self.tokenizer.bos_id] if self.add_bos and self.tokenizer.bos_id is not None else []
        prompt_ids = bos + self.tokenizer.encode(prompt)
        if not prompt_ids:
            raise SettingsError("This model was trained without BOS, so it needs a prompt that is not empty.")
        new_ids = self._new_ids(weights, prompt_ids, (max_tokens, temperature, seed), *self._end_ids)
        return Continuation(prompt_ids, new_ids, continuation_text(self.tokenizer, prompt_ids, new_ids))

    def answer(
        self, weights: Weights, messages: list[Message], max_tokens: int, temperature: float, seed: int = 0
    ) -> Continuation:
        """The assistant's next turn."""
        encoder = ChatEncoder(self.tokenizer)
        try:
            prompt_ids = encoder.prompt(messages)
        except RefusedError as error:
            raise SettingsError(f"This prompt cannot be used: {error}") from error
        ends = sorted(encoder.end_ids)
        new_ids = self._new_ids(weights, prompt_ids, (max_tokens, temperature, seed), *ends)
        if encoder.end_id is None:  # then a turn ends on plain text
            has_ended = (encoder.ending in encoder.decode(new_ids[:count]) for count in range(1, len(new_ids) + 1))
            new_ids = new_ids[: next((at + 1 for at, ended in enumerate(has_ended) if ended), None)]
        words = new_ids[:-1] if new_ids[-1] in ends else new_ids
        text = continuation_text(self.tokenizer, prompt_ids, words)
        return Continuation(prompt_ids, new_ids, text.partition(encoder.ending)[0])
