"""The commands that take a model, on each family's folder. CPU devices stand in for the slice of `compile`."""

import types

import numpy as np
import pytest
from jax.experimental import topologies

from tests.support import chat, corpus, families
from tests.support.in_process import headrace_in_process
from tpu_jobs.compiling import choosing, step
from tpu_jobs.huggingface.sources import read_architecture
from tpu_jobs.model.weight_specs import weight_count

pytestmark = pytest.mark.drill


@pytest.mark.parametrize("name", families.CONFIGS)
def test_evaluate_generate_and_compile(name, devices, tmp_path, monkeypatch):
    families.write_without_torch(name, model := tmp_path / "model")
    chat.write_tokenizer(model)
    text = corpus.write_shard(tmp_path / "text", corpus.documents(4))
    settings = {"base_output_directory": tmp_path / "runs", "max_target_length": 64}
    score = headrace_in_process("evaluate", model, eval_sets=f"text={text}", **settings).ok()["sets"]["text"]
    assert score["documents"] == 4 and np.isfinite(score["loss"]) and score["loss"] > 0

    def greedy(tokens):
        flags = "--prompt", "The class", "--max-tokens", tokens, "--temperature", 0
        return headrace_in_process("generate", model, *flags).ok()["new_ids"]

    assert (short := greedy(2)) and greedy(12)[:2] == short

    monkeypatch.setattr(topologies, "get_topology_desc", lambda *_: types.SimpleNamespace(devices=devices))
    monkeypatch.setattr(choosing, "compile_apart", step.compile_plan)
    fit = headrace_in_process("compile", "tiny", load_parameters_path=model, accelerator_type="v5p-8").ok()
    assert fit["fits"] and fit["collective_bytes"] > weight_count(read_architecture(str(model)))
