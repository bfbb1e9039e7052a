"""Against logits that transformers gave once. `make test-slow` asks it again."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import headrace
from headrace import storage
from tests.support import families
from tests.support.logits import packed_logits
from tpu_jobs.huggingface.model_config import architecture_of
from tpu_jobs.huggingface.sources import read_architecture
from tpu_jobs.huggingface.weight_loading import load_weights
from tpu_jobs.model.attention import cached_attention
from tpu_jobs.model.decoder import Decoder, run_layers
from tpu_jobs.model.mesh import create_mesh
from tpu_jobs.model.model import Model

KNOWN = {name: each["config"] for name, each in json.loads(families.REFERENCE.read_text()).items()}


@pytest.mark.parametrize("name", families.CONFIGS)
def test_packed_documents_have_the_logits_that_transformers_gives_each(name, tmp_path):
    theirs = families.write_without_torch(name, tmp_path)
    np.testing.assert_allclose(families.sampled(packed_logits(tmp_path)), theirs, atol=1e-3)


def test_so_they_have_with_sliding_windows_in_the_splash_kernel_on_a_mesh(tmp_path):
    theirs = families.write_without_torch("qwen2", tmp_path)
    ours = packed_logits(tmp_path, (1, 2, 2), kernel="splash", remat_policy="full")
    np.testing.assert_allclose(families.sampled(ours), theirs, atol=1e-3)


def test_so_they_have_through_the_cache_past_the_window(tmp_path, devices):
    theirs = families.write_without_torch("gemma3", tmp_path)
    on_one = Model(read_architecture(str(tmp_path)), create_mesh((1, 1, 1), devices[:1]))
    model, tokens = Decoder(on_one, load_weights(str(tmp_path), on_one)), families.DOCUMENTS[0]

    @jax.jit
    def last_logits():
        caches = (np.zeros((7, 1, 2, 12, 16), "f"),) * 2
        _, added = model(np.array([tokens[:11]]), np.arange(11)[None], cached_attention(0, np.zeros(1)), caches)
        caches = tuple(jax.numpy.pad(each, [(0, 0)] * 3 + [(0, 1), (0, 0)]) for each in added)
        return model.logits(
            model(np.array([tokens[11:]]), np.array([[11]]), cached_attention(11, np.zeros(1)), caches)[0]
        )

    np.testing.assert_allclose(last_logits()[0, 0, ::128], theirs[1], atol=1e-3)


@pytest.mark.parametrize("kinds", ["aaaa", "aabbb", "ababab", "aabaabaa", "abbab", "aaaaabaaaaabaa"])
def test_layers_of_several_kinds_run_in_order_with_no_conditional(kinds):
    def layer_of(kind):
        return lambda x, number: (3 * x + number * (kind == "a"), x)

    def run(x):
        return run_layers(layer_of, x, np.arange(len(kinds)), kinds, unroll=False)

    x, inputs = 1, []
    for number, kind in enumerate(kinds):
        x, seen = layer_of(kind)(x, number)
        inputs.append(seen)
    assert jax.tree.map(lambda each: each.tolist(), run(np.int32(1))) == (x, inputs)
    assert "cond[" not in str(jax.make_jaxpr(run)(1))


def test_the_spellings_of_transformers_4_mean_the_same():
    def without(name, *keys):
        return {key: value for key, value in KNOWN[name].items() if key not in (*keys, "rope_parameters")}

    older = {
        "gemma3": without("gemma3", "layer_types", "tie_word_embeddings")
        | {"sliding_window_pattern": 3, "rope_theta": 1000, "rope_local_base_freq": 50}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8}},
        "qwen2": without("qwen2", "layer_types") | {"rope_theta": 10_000, "rope_scaling": None},
        "llama-linear": without("llama-linear") | {"rope_scaling": {"type": "linear", "factor": 4}},
    }
    assert all(architecture_of(config, "") == architecture_of(KNOWN[name], "") for name, config in older.items())
    assert not architecture_of(older["qwen2"] | {"use_sliding_window": False}, "").sliding_layers


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"model_type": "gemma2"}, "model_type=gemma2"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act=relu2"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "rope_type=longrope"),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2]}}, "mrope_section"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("gemma3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(name, changes, named):
    with pytest.raises(headrace.SettingsError, match=named):
        architecture_of(KNOWN[name] | changes, "model")


def test_a_head_that_differs_from_a_tied_embedding_is_kept(tmp_path):
    theirs = families.write_without_torch("mistral", tmp_path, tie_word_embeddings=True)
    np.testing.assert_allclose(families.sampled(packed_logits(tmp_path)), theirs, atol=1e-3)
    tensors = safetensors.numpy.load_file(file := tmp_path / "model.safetensors")
    safetensors.numpy.save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, file)
    assert read_architecture(str(tmp_path)).logits_via_embedding


def test_a_tied_model_that_is_downloaded_loads_without_the_hub(tmp_path, monkeypatch):
    theirs = families.write_without_torch("qwen2", tmp_path)

    def offline(repository, name):
        if not (tmp_path / name).exists():
            raise headrace.TransientError("not cached")
        return str(tmp_path / name)

    monkeypatch.setattr("headrace.model_files._download", offline)
    np.testing.assert_allclose(families.sampled(packed_logits("some/model")), theirs, atol=1e-3)


def test_damaged_files_are_named(tmp_path):
    families.write_without_torch("qwen3", tmp_path, intermediate_size=40)
    with pytest.raises(headrace.SettingsError, match=r"gate_proj\.weight does not have the shape"):
        packed_logits(tmp_path)
    families.write_without_torch("qwen3", tmp_path, attention_bias=True)
    with pytest.raises(headrace.SettingsError, match=r"lacks the tensor model\.layers\.0\.self_attn\.q_proj\.bias"):
        packed_logits(tmp_path)
    file = tmp_path / "model.safetensors"
    for content in (file.read_bytes()[:-9], file.read_bytes() + b"more", b"<html>Not found</html>"):
        file.write_bytes(content)
        with pytest.raises(headrace.SettingsError, match=r"model\.safetensors is cut off or damaged"):
            packed_logits(tmp_path)


def test_weights_are_read_a_tensor_at_a_time_also_from_a_bucket(tmp_path, emulator, monkeypatch):
    theirs = families.write_without_torch("qwen3", tmp_path)
    for file in tmp_path.iterdir():
        storage.write(f"{emulator.root}/{file.name}", file.read_bytes())
    sizes, open_ranges = [], storage.range_reader

    def noting_sizes(file):
        read = open_ranges(file)
        return lambda start, size: sizes.append(size) or read(start, size)

    monkeypatch.setattr(storage, "range_reader", noting_sizes)
    np.testing.assert_allclose(families.sampled(packed_logits(emulator.root)), theirs, atol=1e-3)
    assert max(sizes) == 512 * 32 * 4 < (tmp_path / "model.safetensors").stat().st_size / 2
