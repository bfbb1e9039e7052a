"""What can be checked without torch. `make test-slow` compares logits and continuations."""

import json
import pathlib
import shutil
import textwrap

import pytest
import sentencepiece
import transformers

import headrace as library
from tests.support import chat, corpus, families
from tests.support.in_process import headrace_in_process
from tests.support.tokenizers import from_hub, write_tiktoken
from tpu_jobs.exporting.small_files import tokenizer_files
from tpu_jobs.huggingface.sources import read_architecture

CODE = pathlib.Path(textwrap.__file__).read_text()
TEXTS = [*corpus.documents(100, 8), *CODE.split("\n\n"), " a  b\t\r\n", "naïve 日本語 😀", "<s> </s> <unk> <0x41>", ""]


@pytest.mark.parametrize(
    "kind", ["bpe", "unigram", "normalizing", "tiktoken", "openai-community/gpt2", "google-t5/t5-large"]
)
def test_an_exported_tokenizer_gives_the_same_ids_in_transformers(kind, tmp_path, cache_dir, tokenizer_path):
    if kind in ("bpe", "unigram"):
        path = corpus.write_shard(tmp_path / "data", [*corpus.documents(300), CODE])
        options = library.TokenizerOptions(vocab_size=1000, tokenizer_algorithm=kind)
        report = library.train_tokenizer(
            library.discover(library.DataOptions(grain_train_files=path)), options, cache_dir=cache_dir
        )
        ours = library.load_tokenizer(report.path)
    else:
        local = {"normalizing": tokenizer_path, "tiktoken": write_tiktoken(tmp_path / "ranks")}
        ours = library.load_tokenizer(local[kind]) if kind in local else from_hub(kind)
    for name, content in tokenizer_files(ours, add_bos=True).items():
        (tmp_path / name).write_text(content)
    theirs, bos = transformers.AutoTokenizer.from_pretrained(tmp_path), [] if ours.bos_id is None else [ours.bos_id]
    # T5's own model finds a typed `</s>`, which transformers cannot be told to spell out.
    differing = [text for text in TEXTS if "</s>" in text and "t5" in kind]
    assert [text for text in TEXTS if theirs.encode(text) != bos + ours.encode(text)] == differing
    assert (
        theirs.decode(ours.encode(TEXTS[0])) == ours.decode(ours.encode(TEXTS[0]))
        and theirs.eos_token_id == ours.eos_id
    )


def test_an_export_loads_back_as_the_same_model(micro, tmp_path):
    trained = headrace_in_process("train", "tiny", **micro, steps=20).ok()
    headrace_in_process("export", trained["run_dir"], "--to", tmp_path / "out").ok()
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.model_type, config.num_key_value_heads, config.vocab_size) == ("llama", 2, 512)
    loaded = micro | {"tokenizer_path": "", "load_parameters_path": tmp_path / "out"}
    assert (
        headrace_in_process("train", "tiny", **loaded, steps=1, learning_rate=0).ok()["eval_loss"]
        == trained["eval_loss"]
    )
    headrace_in_process("export", trained["run_dir"], "--to", tmp_path / "out").refused(2, "already holds")
    sample = headrace_in_process(
        "generate", trained["run_dir"], "--prompt", "The class", "--max-tokens", 5, "--temperature", 0
    ).ok()
    assert sample["prompt_ids"] == transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("The class")
    assert len(sample["new_ids"]) == 5 or sample["new_ids"][-1] == config.eos_token_id


def test_no_file_of_an_export_holds_a_path_of_the_run_or_of_its_source(train, tmp_path, tokenizer_path):
    families.write_without_torch("llama-linear", source := tmp_path / "source", _name_or_path=str(tmp_path / "earlier"))
    chat.write_tokenizer(source, name_or_path=str(source), special_tokens_map_file=str(source / "map.json"))
    shutil.copy(tokenizer_path, source / "tokenizer.model")
    private = str(pathlib.Path(tokenizer_path).parents[1]).encode()
    assert private in (source / "tokenizer.model").read_bytes() and private in str(tmp_path).encode()
    run_dir = train(load_parameters_path=source, tokenizer_path="", steps=1).ok()["run_dir"]
    files = {*headrace_in_process("export", run_dir, "--to", out := tmp_path / "out").ok()["files"]} - {"README.md"}
    assert [name for name in files if private in (out / name).read_bytes()] == []
    for load in (
        lambda folder: sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")),
        transformers.AutoTokenizer.from_pretrained,
    ):
        assert load(out).encode(TEXTS[0]) == load(source).encode(TEXTS[0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "neither a Headrace run"),
        ({"model_type": "gpt2"}, "model_type=gpt2"),
        ({"model_type": "llama"}, "does not describe"),
    ],
)
def test_a_folder_without_a_model_that_can_be_read_is_refused(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(library.SettingsError, match=message):
        read_architecture(str(tmp_path))
