import jax
import numpy as np

import headrace
from tests.support.model import SHAPE
from tpu_jobs.model.decoder import Decoder, Runtime
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.sampling import Sampler
from tpu_jobs.model.weights import initial_weights


def test_sampling_with_a_cache_equals_running_the_whole_text_again(devices, tokenizer_path):
    runtime = Runtime(create_mesh((1, 1, 1), devices[:1]))
    shape = SHAPE.replace(vocab_size=600, logits_via_embedding=True)
    weights = jax.tree.map(lambda weight: 3 * weight, initial_weights(shape, runtime.mesh, 1))
    sampler, model = (
        Sampler(shape, runtime, headrace.load_tokenizer(tokenizer_path), True),
        Decoder(shape, runtime, weights),
    )
    prompt, new, _ = sampler.continue_text(weights, "The class", 12, 0)
    tokens = np.array([prompt + new])
    hidden, _ = model(tokens, np.indices(tokens.shape)[1], runtime.attention_within(np.ones_like(tokens)))
    assert model.logits(hidden)[0, len(prompt) - 1 : -1, :512].argmax(-1).tolist() == new and len(set(new)) > 3
    samples = [sampler.continue_text(weights, "The", 12, 5.0, seed).new_ids for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
