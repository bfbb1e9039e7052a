import pytest
import tokenizers

import headrace
from tests.support import corpus
from tests.support.commands import metrics
from tests.support.in_process import headrace_in_process
from tests.support.tokenizers import write_tiktoken


def trained(folder, model, trainer):
    made = tokenizers.Tokenizer(model)
    made.pre_tokenizer, made.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    made.train_from_iterator([*corpus.documents(200), "< / > |"], trainer)
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return folder


@pytest.fixture(params=["sentencepiece", "tiktoken", "unigram", "bpe"])
def path(request, tmp_path, tokenizer_path):
    options = {"vocab_size": 400, "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    if request.param == "unigram":
        return trained(
            tmp_path, tokenizers.models.Unigram(), tokenizers.trainers.UnigramTrainer(unk_token="<unk>", **options)
        )
    if request.param == "bpe":
        return trained(tmp_path, tokenizers.models.BPE(), tokenizers.trainers.BpeTrainer(**options))
    return tokenizer_path if request.param == "sentencepiece" else write_tiktoken(tmp_path / "ranks")


def test_one_rule_holds_for_every_kind_and_is_saved_with_the_tokenizer(path, tmp_path):
    spelling = headrace.load_tokenizer(path)
    mark = next(text for text, id in spelling.special_tokens.items() if id == spelling.eos_id)
    text = f"the end{mark} of {mark}"
    assert spelling.eos_id not in spelling.encode(text) and spelling.decode(spelling.encode(text)) == text
    saved = headrace.load_tokenizer(path, special_tokens_in_text="parse").save(tmp_path / "saved")
    parsing = headrace.load_tokenizer(saved)
    assert parsing.encode(text).count(parsing.eos_id) == 2 and parsing.encode("the end") == spelling.encode("the end")
    assert parsing.encode(text)[-1] == parsing.eos_id


def test_a_unigram_model_needs_no_unknown_token(tmp_path):
    trainer = tokenizers.trainers.UnigramTrainer(vocab_size=400, special_tokens=["</s>", "\u2603"], show_progress=False)
    tokenizer = headrace.load_tokenizer(trained(tmp_path, tokenizers.models.Unigram(), trainer))
    assert tokenizer.eos_id not in tokenizer.encode("the </s>")


@pytest.mark.parametrize("pretokenize", [False, True])
def test_a_run_counts_them_and_follows_the_setting(train, tmp_path, pretokenize):
    texts = [f"{text} </s>" * (at < 7) or text for at, text in enumerate(corpus.documents(60))]
    data = {
        "grain_train_files": corpus.write_shard(tmp_path / "a.jsonl", texts, "jsonl"),
        "pretokenize": pretokenize,
        "steps": -1,
    }
    spelled, parsed = train("batches", **data).ok(), train("batches", **data, special_tokens_in_text="parse").ok()
    assert spelled["tokens"] > parsed["tokens"]
    run = train(**data, special_tokens_in_text="parse")
    assert "holds 7 special tokens: </s> (7)" in run.stderr and run.ok()
    assert metrics(tmp_path / "run", "batch_digest") == parsed["batch_digests"]
    train(**data, num_epoch=2).refused(2, "special_tokens_in_text was parse")
    inherited = train("batches", **data, run_name="next", tokenizer_path="", load_parameters_path=tmp_path / "run")
    assert inherited.ok()["batch_digests"] == parsed["batch_digests"]
    headrace_in_process("export", tmp_path / "run", "--to", tmp_path / "out").ok()
    assert '"split_special_tokens": false' in (tmp_path / "out/tokenizer_config.json").read_text()
