import jax
import numpy as np
import pytest

import headrace
from tests.support import families
from tests.support.logits import packed_logits
from tests.support.model import SHAPE
from tpu_jobs.huggingface.sources import read_architecture
from tpu_jobs.huggingface.weight_loading import load_weights
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model
from tpu_jobs.model.predictor import Predictor, Sampling

PROMPTS = [[1, 40, 50], [1, *range(60, 100)], [1, 9]]


@pytest.fixture(scope="module")
def decoder(devices):
    model = Model(SHAPE.replace(vocab_size=600), create_mesh((1, 2, 1), devices[:2]))
    return Decoder(model, jax.tree.map(lambda weight: 3 * weight, model.initial_weights(1)))


@pytest.fixture(scope="module")
def predictor(decoder, tokenizer_path):
    return Predictor(decoder.model, decoder.weights, headrace.load_tokenizer(tokenizer_path))


@pytest.fixture(scope="module")
def greedy(predictor):
    return predictor.continuations(PROMPTS, Sampling(20), {-1})


def test_rows_of_any_length_continue_as_each_whole_text_does_alone(decoder, greedy):
    tokens = np.array([(prompt + new + [0] * 64)[:64] for prompt, new in zip(PROMPTS, greedy)])
    hidden = jax.jit(lambda: decoder(tokens, np.indices(tokens.shape)[1], decoder.attention_within(tokens * 0))[0])()
    likeliest = np.asarray(decoder.logits(hidden))[..., :512].argmax(-1)
    for row, (prompt, new) in enumerate(zip(PROMPTS, greedy)):
        assert likeliest[row, len(prompt) - 1 :][:20].tolist() == new and len(set(new)) > 3


def test_prompts_that_share_their_start_continue_as_each_does_alone(predictor):
    start = [1, *range(200, 237)]
    prompts = [[*start, 5, 6], start, [*start, *range(70, 85)], [*start, 9]]
    alone = [predictor.continuations([each], Sampling(6), {-1})[0] for each in prompts]
    assert predictor.continuations(prompts, Sampling(6), {-1}) == alone and len({*map(tuple, alone)}) == 4


def test_each_row_ends_by_itself_on_an_end_token_or_by_the_caller_s_rule(predictor, greedy):
    end = greedy[0][11]
    ended = predictor.continuations(PROMPTS, Sampling(20), {end}, lambda new: new == greedy[1][:3])
    assert ended[0] == greedy[0][: greedy[0].index(end) + 1] and ended[1] == greedy[1][:3]
    assert predictor.continuations(PROMPTS, Sampling(0), {end}) == [[], [], []]
    assert ended[2] == greedy[2][: [*greedy[2], end].index(end) + 1]


def test_a_seed_gives_its_sample_in_any_row_and_equal_prompts_get_different_ones(predictor):
    first, second = predictor.continuations(PROMPTS[:1] * 2, Sampling(12, 5.0, seed=0), {-1})
    assert first != second == predictor.continuations(PROMPTS[:1] * 2, Sampling(12, 5.0, seed=1), {-1})[0]


def test_padding_does_not_stretch_a_dynamic_rope(tmp_path, tokenizer_path):
    families.write_without_torch("llama-dynamic", tmp_path)
    model, document = Model.on_all_devices(read_architecture(str(tmp_path))), families.DOCUMENTS[1]
    predictor = Predictor(model, load_weights(str(tmp_path), model), headrace.load_tokenizer(tokenizer_path))
    last = len(families.DOCUMENTS[0]) + len(document) - 1
    expected = jax.nn.log_softmax(packed_logits(tmp_path)[last])[7]
    assert predictor.likelihoods([[*document, 7]], [1])[0][0] == pytest.approx(float(expected), abs=1e-3)
