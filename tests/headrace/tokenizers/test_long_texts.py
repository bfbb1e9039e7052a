import random

import numpy as np
import pytest
import tokenizers

import headrace
from tests.support import corpus
from tests.support.tokenizers import from_hub, write_tiktoken

PROSE = "\n".join(corpus.documents(1500))
CHINESE = "\n".join(corpus.noise(3000))


@pytest.fixture(params=["sentencepiece", "trained", "tiktoken", "openai-community/gpt2", "google-t5/t5-small"])
def tokenizer(request, tokenizer_path, tmp_path, dataset):
    if request.param == "trained":
        manifest = headrace.discover(headrace.DataOptions(dataset_path=dataset))
        return headrace.load_tokenizer(
            headrace.train_tokenizer(manifest, headrace.TokenizerOptions(vocab_size=600)).path
        )
    own = {"sentencepiece": tokenizer_path, "tiktoken": write_tiktoken(tmp_path / "ranks")}
    return headrace.load_tokenizer(own[request.param]) if request.param in own else from_hub(request.param)


def test_pieces_give_the_ids_of_the_whole(tokenizer, monkeypatch):
    broken = bytes(random.Random(0).choice(b"ab \xc3\xa9\xff\x80") for _ in range(30_000))
    texts = [b"short", PROSE[:150_000].encode(), CHINESE.encode(), b"", CHINESE.replace("\n", "").encode(), broken]
    monkeypatch.setattr("headrace.tokenizers.tokenizer.PIECE_BYTES", 1 << 30)
    wholes = tokenizer.encode_batch(texts)
    monkeypatch.setattr("headrace.tokenizers.tokenizer.PIECE_BYTES", 2000)
    for in_pieces, whole in zip(tokenizer.encode_batch(texts), wholes, strict=True):
        assert in_pieces.dtype == np.int32 and np.array_equal(in_pieces, whole)


def test_a_million_spaces_are_tokenized(tmp_path):
    tokenizer, text = headrace.load_tokenizer(write_tiktoken(tmp_path / "ranks")), f"a{' ' * 1_200_000}b"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_dropout_is_turned_off(tmp_path):
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.train_from_iterator(corpus.documents(200), tokenizers.trainers.BpeTrainer(vocab_size=400, show_progress=False))
    expected = made.encode(PROSE[:2000]).ids
    made.model.dropout = 0.5
    made.save(str(tmp_path / "tokenizer.json"))
    assert made.encode(PROSE[:2000]).ids != expected == headrace.load_tokenizer(tmp_path).encode(PROSE[:2000])
