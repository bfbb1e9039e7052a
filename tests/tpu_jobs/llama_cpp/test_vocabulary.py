import copy
import io
import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from headrace import SettingsError
from headrace.tokenizers.sentencepiece import SentencePieceTokenizer
from tests.support import chat, corpus
from tests.support.llama_cpp import PLAIN_TEMPLATE, byte_level, described, like_sentencepiece, saved
from tpu_jobs.llama_cpp.gguf_file import require_writable
from tpu_jobs.llama_cpp.vocabulary import vocabulary_of


def trained(**changes):
    settings = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400, "minloglevel": 2, "num_threads": 1}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    model, texts = io.BytesIO(), iter(corpus.documents(40))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_writer=model, **settings | changes)
    return SentencePieceTokenizer(model.getvalue())


def vocabulary(tokenizer, *arguments, **named):
    model = described(tokenizer, *arguments, **named)
    return vocabulary_of(tokenizer, model.files, model.shape.vocab_size)


def assert_refused(tokenizer, reason, template=""):
    with pytest.raises(SettingsError, match=f"{reason}.*tokenizer_algorithm=bpe"):
        require_writable(described(tokenizer, template), "float16")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "unigram"}, "is a unigram model"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalizes"),
        ({"remove_extra_whitespaces": True}, "normalizes"),
        ({"byte_fallback": False}, "in bytes"),
        ({"user_defined_symbols": ["<x>"]}, "user-defined"),
    ],
)
def test_a_sentencepiece_model_that_llama_cpp_reads_differently_is_refused(changes, reason):
    assert_refused(trained(**changes), reason)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("normalizer", normalizers.Lowercase()),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", pre_tokenizers.Sequence([pre_tokenizers.Digits(), byte_level("gpt-2").pre_tokenizer])),
        ("pre_tokenizer", byte_level("tekken").pre_tokenizer),  # without its `ignore_merges`
        ("pre_tokenizer", pre_tokenizers.Metaspace()),
    ],
)
def test_so_are_rules_that_are_not_known(part, value, tmp_path):
    tokenizer = byte_level("gpt-2")
    setattr(tokenizer, part, value)
    assert_refused(saved(tokenizer, tmp_path), "not known")


def test_so_are_a_token_that_takes_spaces_along_and_a_tokenizer_without_an_end(tokenizer, tmp_path):
    stripping = byte_level("gpt-2")
    stripping.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True)])
    assert_refused(saved(stripping, tmp_path), "<mask>")
    endless = copy.copy(tokenizer)
    endless.eos_id = None
    assert_refused(endless, "no EOS")


def test_so_are_merges_that_leave_out_a_way_to_make_a_token(tmp_path):
    content = json.loads(like_sentencepiece("gemma", trained()).to_str())
    merges = content["model"]["merges"]
    content["model"]["merges"] = [*{left + right: [left, right] for left, right in merges}.values()]
    assert_refused(saved(tokenizers.Tokenizer.from_str(json.dumps(content)), tmp_path), "merges in another way")


def test_in_a_chat_model_the_template_decides_on_bos(tokenizer):
    cases = [("", True), ("", False), (chat.stock("headers"), True), (PLAIN_TEMPLATE, True)]
    assert [vocabulary(tokenizer, *case).added_bos for case in cases] == ["<s>", "", "<s>", ""]


def test_the_template_for_tools_goes_along(tokenizer):
    model = described(tokenizer, PLAIN_TEMPLATE)
    files = model.files | {"additional_chat_templates/tool_use.jinja": chat.stock("brackets").encode()}
    metadata = vocabulary_of(tokenizer, files, tokenizer.vocab_size).metadata
    assert metadata["tokenizer.chat_template"] == PLAIN_TEMPLATE
    assert metadata["tokenizer.chat_template.tool_use"] == chat.stock("brackets")


def test_what_the_file_cannot_say_is_logged(tokenizer, caplog):
    require_writable(described(tokenizer, chat.stock("headers"), generation={"eos_token_id": [2, 8]}), "float16")
    assert not caplog.text
    require_writable(described(tokenizer, chat.stock("headers"), generation={"eos_token_id": [2, 8, 9]}), "float16")
    assert "ends at '<turn>'" in caplog.text
    require_writable(described(trained(), PLAIN_TEMPLATE.replace("eos_token", "'END'")), "float16")
    assert "ends at 'END'" in caplog.text and "with a space" in caplog.text
