import pytest

import headrace
from tests.support import llama_cpp


@pytest.fixture(scope="session")
def own_bpe(tmp_path_factory):
    """As a run trains it."""
    cache = str(tmp_path_factory.mktemp("cache"))
    manifest = headrace.discover(headrace.DataOptions(dataset_path="builtin:python"))
    options = headrace.TokenizerOptions(vocab_size=1024, tokenizer_algorithm="bpe", max_corpus_chars=200_000)
    return headrace.load_tokenizer(headrace.train_tokenizer(manifest, options, cache_dir=cache).path)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return llama_cpp.saved(llama_cpp.byte_level("llama-3"), tmp_path_factory.mktemp("tokenizer"))
