import subprocess
import sys
import weakref

import gguf
import numpy as np
import pytest

from headrace import HeadraceError, SettingsError
from tests.support import families
from tests.support.llama_cpp import described, random_tensors, written
from tpu_jobs.llama_cpp.gguf_file import read_gguf, require_writable, write_gguf

GEMMA = families.CONFIGS["gemma3"] | {"layer_types": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("config", "dtype", "most"),
    [
        (families.CONFIGS["llama"], "float16", 1e-3),
        (families.CONFIGS["qwen2"], "bfloat16", 4e-3),
        (families.CONFIGS["mistral"] | {"head_dim": 16}, "q8_0", 5e-3),
        (GEMMA, "float16", 1e-3),
    ],
)
def test_the_weights_come_back(config, dtype, most, tokenizer, tmp_path):
    model = described(tokenizer, **config)
    tensors = random_tensors(model.shape)
    read = read_gguf(str(written(model, tmp_path, dtype, tensors)), model.shape)
    for name, values in random_tensors(model.shape).items():
        assert read(name).dtype == np.float32 and np.array_equal(tensors[name], values)
        np.testing.assert_allclose(read(name), values, rtol=0, atol=most if values.ndim == 2 else 1e-6)


def test_q8_0_leaves_vectors_and_rows_of_odd_lengths_finer(tokenizer, tmp_path):
    tensors = gguf.GGUFReader(written(described(tokenizer), tmp_path, "q8_0")).tensors
    kinds = {each.name: each.tensor_type.name for each in tensors}
    assert [kinds[f"blk.0.ffn_{name}.weight"] for name in ("up", "down", "norm")] == ["Q8_0", "F16", "F32"]


def test_one_tensor_is_held_at_a_time(tokenizer, tmp_path):
    model, given, sizes = described(tokenizer), [], []
    tensors, path = random_tensors(model.shape), tmp_path / "model.gguf"

    def tensor(name):
        assert all(each() is None for each in given)
        given.append(weakref.ref(values := tensors[name].copy()))
        sizes.append(path.stat().st_size)
        return values

    write_gguf(str(path), model, tensor, "float16")
    assert len(given) == len(tensors) and sizes == sorted({*sizes})


@pytest.mark.parametrize(("dtype", "value"), [("float16", -7e4), ("q8_0", 1e7)])
def test_a_value_that_overflows_names_bfloat16(dtype, value, tokenizer, tmp_path):
    model = described(tokenizer)
    tensors = random_tensors(model.shape)
    tensors[UP][3, 3] = value
    with pytest.raises(SettingsError, match=f"{UP} .* --dtype bfloat16"):
        written(model, tmp_path, dtype, tensors)
    read = read_gguf(str(written(model, tmp_path, "bfloat16", tensors)), model.shape)
    assert read(UP)[3, 3] == pytest.approx(value, rel=0.01)


def test_tensors_that_are_wrong_are_not_written(tokenizer, tmp_path):
    model = described(tokenizer)
    tensors = random_tensors(model.shape)
    with pytest.raises(ValueError, match="has the sizes"):
        written(model, tmp_path, tensors=tensors | {UP: tensors[UP].T})
    tensors[UP][3, 3] = np.nan
    with pytest.raises(HeadraceError, match="not finite"):
        written(model, tmp_path, "bfloat16", tensors)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, "activation"),
        ({"model_type": "qwen3", "attention_bias": True}, "biases on query"),
        ({"model_type": "qwen2", "head_dim": 16}, "head_dim"),
        (families.CONFIGS["llama"] | {"model_type": "qwen2"}, "rope_type=llama3"),
        ({"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        (GEMMA | {"rope_parameters": {"full_attention": YARN}}, "rope_type=yarn"),
        (families.CONFIGS["gemma3"], "layer_types"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(config, named, tokenizer):
    with pytest.raises(SettingsError, match=f"{named}.*--format safetensors"):
        require_writable(described(tokenizer, **config), "float16")


@pytest.mark.parametrize(
    ("config", "context", "lacking"),
    [
        (families.CONFIGS["mistral"], 7, "sliding window"),
        (families.CONFIGS["qwen2"], 7, "sliding window"),
        (families.CONFIGS["llama-dynamic"], 16, "dynamic RoPE"),
        (families.CONFIGS["mistral"] | {"max_position_embeddings": 7}, 7, None),
        (GEMMA, 131_072, None),
        ({"rope_parameters": YARN, "max_position_embeddings": 16}, 64, None),
    ],
)
def test_the_context_ends_where_llama_cpp_would_differ(config, context, lacking, tokenizer, tmp_path, caplog):
    model = described(tokenizer, **config)
    require_writable(model, "float16")
    assert lacking in caplog.text if lacking else not caplog.text
    fields = gguf.GGUFReader(written(model, tmp_path)).fields
    assert fields[f"{fields['general.architecture'].contents()}.context_length"].contents() == context


def test_another_dtype_and_a_missing_package_name_the_fix(tokenizer, monkeypatch):
    with pytest.raises(SettingsError, match="float16, bfloat16, q8_0, and not float32"):
        require_writable(described(tokenizer), "float32")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(SettingsError, match=r"pip install 'headrace\[gguf\]'"):
        require_writable(described(tokenizer), "float16")


def test_importing_it_needs_neither_jax_nor_the_extra():
    program = "import sys, tpu_jobs.llama_cpp.modelfile; print(*{'jax', 'gguf'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"\n"
