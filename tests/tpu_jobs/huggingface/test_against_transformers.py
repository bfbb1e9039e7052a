"""Needs torch, which `make test-slow` installs in an environment of its own."""

import json
import os
import subprocess

import numpy as np
import pytest

from headrace import load_tokenizer
from tests.support import chat, corpus, families, lm_tasks
from tests.support.commands import headrace
from tests.support.in_process import headrace_in_process
from tests.support.logits import packed_logits
from tpu_jobs.huggingface.sources import read_architecture
from tpu_jobs.huggingface.weight_loading import load_weights
from tpu_jobs.model.decoder import Decoder
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model

TORCH_PYTHON = os.environ.get("HEADRACE_TORCH_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TORCH_PYTHON, reason="run `make test-slow`")]

PROMPT = 'The  "class" statement,\n\tnaïvely, defines 12 objects. When a function is called, the'
REFERENCE = """if True:
    import json, sys, numpy, torch, transformers
    name, prompt, out = sys.argv[1:]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").input_ids
    numpy.save(out, model(ids).logits.detach().numpy())
    new = model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1]:]
    print(json.dumps({"prompt_ids": ids[0].tolist(), "new_ids": new.tolist()}))
"""
RANDOM_LLAMA_3 = """if True:
    import sys, torch, transformers
    rope = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
                original_max_position_embeddings=32)
    config = transformers.LlamaConfig(vocab_size=50257, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
                                      num_attention_heads=4, rope_parameters=rope, initializer_range=0.2)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(sys.argv[1], max_shard_size="7MB")
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(sys.argv[1])
"""


def compare_logits(name, tmp_path, devices):
    theirs = json.loads(subprocess.check_output([TORCH_PYTHON, "-c", REFERENCE, name, PROMPT, tmp_path / "logits.npy"]))
    on_one = Model(read_architecture(str(name)), create_mesh((1, 1, 1), devices[:1]))
    model, tokens = Decoder(on_one, load_weights(str(name), on_one)), np.array([theirs["prompt_ids"]])
    hidden, _ = model(tokens, np.indices(tokens.shape)[1], model.attention_within(np.ones_like(tokens)))
    difference = np.abs(model.logits(hidden) - np.load(tmp_path / "logits.npy")).max()
    print(f"largest difference in logits: {difference:.2g}")
    assert difference < 1e-3
    return theirs


def test_smollm2(tmp_path, devices):
    compare_logits("HuggingFaceTB/SmolLM2-135M", tmp_path, devices)


def test_llama_3_rope_scaling_from_sharded_bfloat16_files(tmp_path, devices):
    subprocess.run([TORCH_PYTHON, "-c", RANDOM_LLAMA_3, tmp_path / "model"], check=True)
    assert (tmp_path / "model/model.safetensors.index.json").exists()
    compare_logits(tmp_path / "model", tmp_path, devices)


@pytest.mark.parametrize(("algorithm", "tied"), [("bpe", False), ("unigram", True)])
def test_an_exported_model_gives_the_same_ids_and_greedy_continuation(micro, tmp_path, devices, algorithm, tied):
    settings = micro | {
        "tokenizer_path": "",
        "vocab_size": 600,
        "tokenizer_algorithm": algorithm,
        "logits_via_embedding": tied,
    }
    run_dir = headrace("train", "tiny", **settings, steps=600, learning_rate=1e-2).ok()["run_dir"]
    headrace("export", run_dir, "--to", tmp_path / "out").ok()
    ours = headrace("generate", run_dir, "--prompt", PROMPT, "--max-tokens", 24, "--temperature", 0).ok()
    theirs = compare_logits(tmp_path / "out", tmp_path, devices)
    assert theirs == {key: ours[key] for key in theirs} and len(set(ours["new_ids"])) > 1


RELOADED = """if True:
    import json, sys, numpy, torch, transformers
    from tests.support.families import DOCUMENTS
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
    assert not any(notes.values()), notes
    numpy.save(sys.argv[2], numpy.concatenate([model(torch.tensor([each])).logits[0].detach() for each in DOCUMENTS]))
    print(type(model).__name__)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    subprocess.run([TORCH_PYTHON, "-m", "tests.support.families", folder := tmp_path_factory.mktemp("hf")], check=True)
    return folder


@pytest.mark.parametrize("name", families.CONFIGS)
def test_each_family_comes_in_trains_and_goes_back_as_its_own_class(written, name, dataset, tmp_path, monkeypatch):
    theirs, model = np.load(written / f"{name}.npy"), chat.write_tokenizer(written / name)
    difference = np.abs(packed_logits(model) - theirs).max()
    print(f"largest difference in logits: {difference:.2g}")
    assert difference < 1e-3
    np.testing.assert_allclose(
        families.write_without_torch(name, tmp_path / "kept"), families.sampled(theirs), atol=1e-4
    )

    settings = {"dataset_path": dataset, "base_output_directory": tmp_path, "max_target_length": 64, "steps": 1}
    run = headrace_in_process("train", "tiny", load_parameters_path=model, eval_steps=1, **settings).ok()["run_dir"]
    monkeypatch.setattr("tpu_jobs.huggingface.weight_files.FILE_BYTES", 100_000)
    headrace_in_process("export", run, "--to", tmp_path / "out").ok()
    kind = subprocess.check_output([TORCH_PYTHON, "-c", RELOADED, tmp_path / "out", tmp_path / "after.npy"], text=True)
    assert kind.split() == json.loads((model / "config.json").read_text())["architectures"]
    trained = packed_logits(run)
    assert np.abs(trained - np.load(tmp_path / "after.npy")).max() < 1e-3 < np.abs(trained - theirs).max()


SMOL, LENGTH = "HuggingFaceTB/SmolLM2-135M", 128
LOSSES = """if True:
    import json, sys, torch, transformers
    name, length, sets = sys.argv[1], int(sys.argv[2]), json.load(sys.stdin)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(name), {}
    for set_name, texts in sets.items():
        found = []
        for text in texts:
            ids = torch.tensor([tokenizer.bos_token_id, *tokenizer(text).input_ids, tokenizer.eos_token_id])
            for row in (ids[start : start + length + 1] for start in range(0, len(ids) - 1, length)):
                logits = model(row[None, :-1]).logits[0].detach()
                found += torch.nn.functional.cross_entropy(logits, row[1:], reduction="none").tolist()
        losses[set_name] = sum(found) / len(found)
    print(json.dumps(losses))
"""
HARNESS = """if True:
    import json, sys, lm_eval, lm_eval.models.huggingface, lm_eval.tasks, transformers
    name, length, tasks, *template = sys.argv[1:]
    manager = lm_eval.tasks.TaskManager(include_path=".", include_defaults=False)
    # AutoTokenizer of transformers 5 drops the rule for digits that SmolLM2's tokenizer.json has.
    own = {"tokenizer": transformers.PreTrainedTokenizerFast.from_pretrained(name), "max_length": int(length) or None}
    model = lm_eval.models.huggingface.HFLM(name, dtype="float32", device="cpu", **own)
    how = {"task_manager": manager, "bootstrap_iters": 0, "apply_chat_template": template == ["True"]}
    done = lm_eval.simple_evaluate(model, tasks=tasks.split(","), **how)
    written = [sample["resps"][0][0] for sample in done["samples"]["write"]]
    print(json.dumps({"results": done["results"], "written": written}))
"""


def test_smollm2_has_the_same_loss_on_each_set(tmp_path):
    sets = {"short": corpus.documents(6, 1, 20), "long": corpus.documents(3, 2, 150), "noise": corpus.noise(2)}
    answer = subprocess.check_output([TORCH_PYTHON, "-c", LOSSES, SMOL, str(LENGTH)], input=json.dumps(sets).encode())
    named = ",".join(f"{name}={corpus.write_shard(tmp_path / name, texts)}" for name, texts in sets.items())
    ours = headrace("evaluate", SMOL, eval_sets=named, max_target_length=LENGTH, cwd=tmp_path, env={"XLA_FLAGS": ""})
    losses = {name: figures["loss"] for name, figures in ours.ok()["sets"].items()}
    print(f"losses: {losses} against {answer}")
    assert losses == pytest.approx(json.loads(answer), abs=1e-3)


def assert_same_answers(model, prompts, tmp_path, length=0, template=False, **changes):
    folder = lm_tasks.write_tasks(tmp_path / "tasks", prompts, [""] * len(prompts), **changes)
    command = [TORCH_PYTHON, "-c", HARNESS, model, str(length), lm_tasks.NAMES, str(template)]
    theirs = json.loads(subprocess.check_output(command, cwd=folder).splitlines()[-1])
    lm_tasks.write_tasks(folder, prompts, theirs["written"], **changes)
    own = {"eval_tasks": lm_tasks.NAMES, "eval_task_path": folder, "apply_chat_template": template}
    own |= {"max_target_length": length} if length else {}
    ours = headrace("evaluate", model, **own, cwd=tmp_path, env={"XLA_FLAGS": ""}).ok()["tasks"]
    print(f"tasks: {ours} against {theirs}")
    assert ours.pop("write")["exact_match"] == 1 and len(set(theirs["written"])) > len(prompts) / 2
    for task, metrics in ours.items():
        for name in (name for name in metrics if not name.endswith("_stderr")):
            assert metrics[name] == pytest.approx(theirs["results"][task][f"{name},none"], rel=1e-3)


def test_smollm2_gives_lm_eval_the_answers_of_its_own_back_end(tmp_path):
    assert_same_answers(SMOL, lm_tasks.starts(6), tmp_path, LENGTH)


@pytest.mark.parametrize("template", [False, True])
def test_so_does_the_chat_model_with_markers_and_examples_in_a_long_prompt(tmp_path, template):
    marked = "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\n"
    long = " ".join(" ".join(corpus.documents(80, 3)).split()[:1350])
    assert 2060 < len(load_tokenizer(SMOL).encode(long)) < 3000
    answered = {"choices": ["a", "b"], "label": 0, "answer": "so"}
    shots = [{"start": f"{each} + {each} =", "written": f"It is {2 * each}."} | answered for each in (1, 2, 3)]
    examples = {"num_fewshot": 2, "fewshot_config": {"samples": shots}, "description": "Be brief.\n"}
    assert_same_answers(
        f"{SMOL}-Instruct", [marked, long, "12 +   7 =", *lm_tasks.starts(2)], tmp_path, 0, template, **examples
    )


def test_and_where_a_task_begins_the_answer(tmp_path):
    assert_same_answers(f"{SMOL}-Instruct", lm_tasks.starts(3), tmp_path, 0, True, gen_prefix="It is about")
