"""Adapters in PEFT's format. The slow tests run PEFT itself, and the others use what it once wrote."""

import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy

from headrace import SettingsError
from tests.support import adapters, chat, families
from tests.support.in_process import headrace_in_process
from tests.support.logits import packed_logits
from tpu_jobs.huggingface.sources import read_architecture

TORCH_PYTHON = os.environ.get("HEADRACE_TORCH_PYTHON")


@pytest.mark.parametrize("family", adapters.OPTIONS)
def test_peft_s_adapter_gives_peft_s_logits(tmp_path, family):
    theirs = adapters.write_without_torch(family, tmp_path / "adapter")
    np.testing.assert_allclose(families.sampled(packed_logits(tmp_path / "adapter")), theirs, atol=1e-3)
    assert np.abs(theirs - families.write_without_torch(family, tmp_path / "base")).max() > 0.1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"rank_pattern": {"q_proj": 8}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 8}}, "alpha_pattern"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"of_a_later_peft": [1]}, "of_a_later_peft"),
        ({"r": "4"}, "does not describe an adapter"),
        ({"r": 8}, "does not fit the base and the rank"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/on/another/machine"}, "Correct base_model_name_or_path"),
    ],
    ids=str,
)
def test_what_is_not_implemented_or_is_wrong_in_its_config_is_refused_by_name(tmp_path, changes, words):
    adapters.write_without_torch("llama", tmp_path / "adapter", **changes)
    with pytest.raises(SettingsError, match=words):
        read_architecture(str(tmp_path / "adapter"))


def test_tensors_that_would_be_ignored_or_are_missing_and_an_adapter_of_an_adapter_are_refused(tmp_path):
    adapters.write_without_torch("llama", folder := tmp_path / "adapter")
    tensors = safetensors.numpy.load_file(file := folder / "adapter_model.safetensors")
    with_the_head = tensors | {"base_model.model.lm_head.lora_A.weight": np.ones((4, 32), np.float32)}
    for changed, words in ((with_the_head, "holds lm_head.lora_A"), (dict([*tensors.items()][1:]), "lacks the tensor")):
        safetensors.numpy.save_file(changed, file)
        with pytest.raises(SettingsError, match=words):
            read_architecture(str(folder))
    adapters.write_without_torch("llama", folder, base_model_name_or_path=str(folder))
    with pytest.raises(SettingsError, match="base of the adapter"):
        read_architecture(str(folder))


@pytest.mark.drill
def test_peft_s_adapter_is_asked_scored_continued_and_merged(train, tmp_path, dataset):
    theirs = adapters.write_without_torch("qwen2", adapter := tmp_path / "adapter")
    chat.write_tokenizer(tmp_path / "base")
    start = {"load_parameters_path": adapter, "tokenizer_path": "", "steps": 1, "learning_rate": 0}
    train(lora_rank=8, **start).refused(2, "lora_rank=2", "lora_alpha=8")
    for name, more in (("continued", {"lora_rank": 2}), ("merged", {})):
        run = train(run_name=name, **start, **more).ok()["run_dir"]
        headrace_in_process("export", run, "--to", out := tmp_path / f"{name}-out").ok()
        assert json.loads((out / "config.json").read_text())["model_type"] == "qwen2"
        np.testing.assert_allclose(families.sampled(packed_logits(out)), theirs, atol=1e-3)

    def results(model):
        data = {"dataset_path": dataset, "dataset_name": "corpus", "max_target_length": 64}
        scores = headrace_in_process("evaluate", model, base_output_directory=tmp_path, **data).ok()["sets"]
        sample = headrace_in_process("generate", model, "--prompt", "The", "--temperature", 0, "--max-tokens", 8)
        return round(scores["eval"]["loss"], 3), sample.ok()["new_ids"]

    assert results(adapter) == results(out) != results(tmp_path / "base")


LOADED_BY_PEFT = """if True:
    import sys, numpy, peft, torch, transformers, warnings
    from tests.support.families import DOCUMENTS
    warnings.simplefilter("error", UserWarning)  # which is how it tells of a key or a tensor that it cannot place
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
    merged = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2])
    logits = [[model(torch.tensor([each])).logits[0].detach() for each in DOCUMENTS] for model in (adapted, merged)]
    numpy.save(sys.argv[3], [numpy.concatenate(each) for each in logits])
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    for module in ("families", "adapters"):
        subprocess.run([TORCH_PYTHON, "-m", f"tests.support.{module}", folder], check=True)
    return folder


@pytest.mark.slow
@pytest.mark.skipif(not TORCH_PYTHON, reason="run `make test-slow`")
@pytest.mark.parametrize("family", adapters.OPTIONS)
def test_each_loads_the_other_s_adapter(written, family, train, tmp_path):
    theirs = np.load(written / f"{family}-adapter.npy")
    coming_in = np.abs(packed_logits(written / f"{family}-adapter") - theirs).max()
    kept = adapters.write_without_torch(family, tmp_path / "adapter")
    np.testing.assert_allclose(kept, families.sampled(theirs), atol=1e-4)

    base = chat.write_tokenizer(written / family)
    run = train(load_parameters_path=base, tokenizer_path="", lora_rank=4, lora_alpha=5.5).ok()["run_dir"]
    headrace_in_process("export", run, "--to", tmp_path / "ours", "--format", "adapter").ok()
    headrace_in_process("export", run, "--to", tmp_path / "merged").ok()
    loading = [TORCH_PYTHON, "-c", LOADED_BY_PEFT, tmp_path / "ours", tmp_path / "merged", tmp_path / "logits.npy"]
    subprocess.run(loading, check=True)
    ours = packed_logits(run)
    going_out = np.abs(np.load(tmp_path / "logits.npy") - ours).max()
    print(f"largest difference in logits: {coming_in:.2g} coming in, {going_out:.2g} going out")
    assert max(coming_in, going_out) < 1e-3 and np.abs(ours - np.load(written / f"{family}.npy")).max() > 0.1
