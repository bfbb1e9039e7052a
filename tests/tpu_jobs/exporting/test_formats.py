"""Precisions, formats, and the check that an export has to pass."""

import json
import os
import sys

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from headrace import storage
from tests.support import chat, corpus, families, llama_cpp, lm_tasks
from tests.support.checkpoints import weights
from tests.support.in_process import headrace_in_process
from tests.support.logits import packed_logits
from tpu_jobs.checkpoints import SavedWeights
from tpu_jobs.exporting import export as exporting
from tpu_jobs.llama_cpp import gguf_file


def export(run, target, *options):
    return headrace_in_process("export", run, "--to", target, *options)


def types_in(folder):
    with safetensors.safe_open(folder / "model.safetensors", "numpy") as file:
        return {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118


@pytest.fixture
def base(tmp_path):
    """As the hub has it, in bfloat16."""
    families.write_without_torch("qwen3", folder := tmp_path / "base", dtype="bfloat16")
    tensors = safetensors.numpy.load_file(file := folder / "model.safetensors")
    safetensors.numpy.save_file({name: each.astype("bfloat16") for name, each in tensors.items()}, file)
    return chat.write_tokenizer(folder, chat.stock("headers"))


@pytest.fixture
def adapted(train, base):
    own = {"load_parameters_path": base, "tokenizer_path": "", "lora_rank": 2, "learning_rate": 1e-2}
    return lambda **changes: train(**own | changes).ok()["run_dir"]


def test_a_model_goes_back_in_its_own_precision_unless_that_would_undo_its_training(adapted, base, tmp_path):
    done = export(run := adapted(), out := tmp_path / "out").ok()
    assert (done["format"], done["dtype"], types_in(out)) == ("safetensors", "bfloat16", {"BF16"})
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16" and 0 < done["divergence"] < 1e-3
    change = np.abs(packed_logits(run) - packed_logits(base)).mean()
    assert np.abs(packed_logits(out) - packed_logits(run)).mean() < change / 10

    done = export(run := adapted(run_name="faint", learning_rate=1e-6), out := tmp_path / "faint-out")
    assert (done.ok()["dtype"], types_in(out)) == ("float32", {"F32"}) and "--dtype bfloat16 rounds it" in done.stderr
    np.testing.assert_allclose(packed_logits(out), packed_logits(run), atol=1e-4)
    assert export(run, out := tmp_path / "asked", "--dtype", "float16").ok() and types_in(out) == {"F16"}


@pytest.mark.drill
def test_sets_and_tasks_score_the_very_model_that_a_16_bit_export_holds(train, base, tmp_path):
    """Its steps are far smaller than the gaps between bfloat16's values."""
    texts = corpus.documents(8)
    scored = {"eval_task_path": lm_tasks.write_tasks(tmp_path / "tasks", texts, texts), "eval_tasks": "read"}
    scored |= {
        "eval_sets": f"a={corpus.write_shard(tmp_path / 'a', texts)}",
        "dtype": "bfloat16",
        "eval_task_length": 64,
    }
    own = {"load_parameters_path": base, "tokenizer_path": "", "learning_rate": 2e-5, "rehearse_chat": False}
    run = train(**own | scored, steps=8).ok()
    export(run["run_dir"], tmp_path / "out", "--dtype", "bfloat16").ok()

    def scores(model):
        found = headrace_in_process("evaluate", model, **scored, max_target_length=64).ok()
        return np.array([found["sets"]["a"]["bits_per_byte"], found["tasks"]["read"]["bits_per_byte"]])

    in_the_job = [run["evaluations"]["a"]["bits_per_byte"], run["tasks"]["read"]["bits_per_byte"]]
    served, start = scores(tmp_path / "out"), scores(base)
    for found in (in_the_job, scores(run["run_dir"])):
        assert (np.abs(found - served) < 0.2 * (start - served)).all()


def test_what_a_writer_has_spoilt_is_never_published(adapted, tmp_path, monkeypatch):
    run, write_model, write_tensors = adapted(), exporting.write_model, exporting.write_tensors

    def swapping(write):
        return lambda place, sizes, tensors, dtype: write(
            place, sizes, lambda name: tensors(name.replace("layers.1.mlp.up", "layers.0.mlp.up")), dtype
        )

    monkeypatch.setattr(exporting, "write_model", swapping(write_model))
    monkeypatch.setattr(exporting, "write_tensors", swapping(write_tensors))
    monkeypatch.setattr(gguf_file._Tensor, "stored", lambda self, values: values[::-1])
    (place := tmp_path / "served").mkdir()
    for options in ((), ("--dtype", "float32"), ("--format", "adapter"), ("--format", "gguf")):
        export(run, place / "out", *options).refused(1, "differs from the run", "not published")
    assert os.listdir(place) == []


def test_what_cannot_be_written_is_refused_with_the_remedy(train, tmp_path, monkeypatch):
    run, out = train(steps=1).ok()["run_dir"], tmp_path / "out"
    export(run, out, "--format", "adapter").refused(2, "has no adapter", "lora_rank")
    export(run, out, "--dtype", "q8_0").refused(2, "--format safetensors takes --dtype float32")
    export(run, out, "--format", "gguf", "--dtype", "float32").refused(2, "--format gguf takes --dtype float16")
    export(run, out, "--format", "gguf").refused(2, "tokenizer_algorithm=bpe")
    monkeypatch.setitem(sys.modules, "gguf", None)
    export(run, out, "--format", "gguf").refused(2, "needs the gguf package")
    export(run, f"{run}/summary.json").refused(2, "is a file")
    assert not out.exists() and not [*tmp_path.glob(".export-*")]


@pytest.mark.drill
def test_a_checkpoint_gives_any_layer_whatever_its_chunks(train, monkeypatch):
    for name, chunk in (("whole", 1 << 30), ("pairs", 2 * 32 * 64 * 4), ("single", 1)):
        monkeypatch.setattr("tpu_jobs.checkpoints._CHUNK_BYTES", chunk)
        run = train(run_name=name, steps=1, base_num_decoder_layers=6).ok()["run_dir"]
        saved, expected = SavedWeights(f"{run}/checkpoints/1"), weights(run, 1)["up"]
        assert all((saved.layer("up", at) == expected[at]).all() for at in (5, 0, 1, 3, 2, 2, 4))
    assert not saved._blocks


@pytest.mark.drill
def test_each_format_goes_to_a_bucket_and_an_adapter_is_read_from_there(adapted, emulator):
    run = adapted()
    for format in ("safetensors", "gguf", "adapter"):
        done = export(run, out := f"{emulator.root}/{format}", "--format", format).ok()
        assert {each.path for each in storage.files_under(out)} == {f"{out}/{name}" for name in done["files"]}
        export(run, out).refused(2, "already holds")
    np.testing.assert_allclose(packed_logits(out), packed_logits(run), atol=1e-5)


@pytest.mark.drill
@llama_cpp.needs_llama_cpp
def test_llama_server_answers_in_the_tuned_format_and_stops(adapted, tmp_path):
    rows = ({"messages": chat.turns(text[:30], "the class")} for text in corpus.documents(200))
    data = {"grain_train_files": chat.write_lines(tmp_path / "a.jsonl", rows), "use_sft": True, "eval_split": ""}
    run = adapted(**data, steps=100, num_epoch=20, lora_rank=8, learning_rate=3e-3)
    for dtype in ("float16", "q8_0"):
        done = export(run, out := tmp_path / dtype, "--format", "gguf", "--dtype", dtype).ok()
        assert {*done["files"]} == {"model.gguf", "Modelfile", "README.md"}
        with llama_cpp.serving(out / "model.gguf") as server:
            (choice,) = server.answer(chat.turns("What is a module?"))["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("the class", "stop")


@pytest.mark.drill
@llama_cpp.needs_llama_cpp
def test_llama_cpp_continues_as_a_model_that_was_trained_here_with_bpe_does(train, tmp_path):
    run = train(tokenizer_path="", tokenizer_algorithm="bpe", vocab_size=512, steps=60).ok()["run_dir"]
    export(run, tmp_path / "out", "--format", "gguf").ok()
    ours = headrace_in_process("generate", run, "--prompt", "The class", "--max-tokens", 8, "--temperature", 0).ok()
    with llama_cpp.serving(tmp_path / "out/model.gguf") as server:
        assert server.ids("The class") == ours["prompt_ids"]
        assert server.greedy(ours["prompt_ids"], len(ours["new_ids"]))[0] == ours["new_ids"]
