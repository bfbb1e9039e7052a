"""A model's files as users come to have them: damaged, edited, half downloaded, or only in the hub's cache."""

import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import headrace
from headrace.tokenizers.loading import read_templates
from tests.support import chat, corpus, families
from tests.support.commands import free_port
from tests.support.logits import packed_logits
from tpu_jobs.huggingface.origin import origin_files
from tpu_jobs.huggingface.sources import read_architecture
from tpu_jobs.huggingface.weight_files import INDEX_FILE, tensors_of

NORM, PARTS = "model.norm.weight", ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


@pytest.fixture
def folder(tmp_path):
    families.write_without_torch("qwen3", tmp_path / "model")
    return tmp_path / "model"


def refused(folder, message):
    with pytest.raises(headrace.SettingsError, match=message):
        read_architecture(str(folder))


def split_in_two(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {name: PARTS[name == NORM] for name in tensors}
    for part in PARTS:
        safetensors.numpy.save_file({key: tensors[key] for key in tensors if weight_map[key] == part}, folder / part)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    return weight_map


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: {"dtype": "BF16"},
        lambda entry: {"dtype": "F64"},
        lambda entry: {"shape": [-1, -32]},
        lambda entry: {"shape": [32.0]},
        lambda entry: {"shape": [10**12]},
        lambda entry: {"data_offsets": [0, 128]},
        lambda entry: {"data_offsets": [-128, 0]},
        lambda entry: {"data_offsets": entry["data_offsets"][::-1]},
        lambda entry: {"data_offsets": []},
    ],
)
def test_a_header_that_the_safetensors_library_refuses_is_refused(folder, change):
    content = (file := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:end])
    header = json.dumps(entries | {NORM: entries[NORM] | change(entries[NORM])}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load_file(file)
    refused(folder, r"model\.safetensors is cut off or damaged")


def test_an_index_names_only_files_in_the_folder(folder):
    weight_map = split_in_two(folder)
    shutil.copy(folder / PARTS[1], outside := folder.parent / "x")
    for name in ("../x", "a/../../x", str(outside)):
        (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map | {NORM: name}}))
        refused(folder, "is no file in the model's folder")
    for content in ("", "[]", "{}", '{"weight_map": []}', '{"weight_map": {"a": 1}}', "[" * 100_000):
        (folder / INDEX_FILE).write_text(content)
        refused(folder, r"index\.json is damaged")


def test_of_two_copies_of_a_tensor_the_index_says_which_counts(folder):
    split_in_two(folder)
    name, last = "model.embed_tokens.weight", safetensors.numpy.load_file(folder / PARTS[1])
    safetensors.numpy.save_file(last | {name: np.zeros((512, 32), "f")}, folder / PARTS[1])
    assert (tensors_of(str(folder))[name].read() == families.random_tensor(name, (512, 32))).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 10**9},
        {"num_hidden_layers": 0},
        {"max_window_layers": -(10**9)},
        {"hidden_size": 10**12},
        {"vocab_size": "many"},
        {"num_attention_heads": 0},
        {"num_key_value_heads": 3},
        {"head_dim": 15},
        {"sliding_window": -1},
        {"rms_norm_eps": math.nan},
        {"rope_parameters": {"rope_theta": -1}},
        {"rope_scaling": {"factor": 0, "rope_type": "linear"}},
    ],
    ids=str,
)
def test_a_number_that_no_model_has_is_refused_by_name(tmp_path, changes):
    families.write_without_torch("qwen2", tmp_path, **changes)
    key, value = next(iter(changes.items()))
    refused(tmp_path, f"config.json has {next(iter(value)) if isinstance(value, dict) else key}=")


def test_weights_that_the_config_has_no_place_for_are_not_dropped(tmp_path):
    for changes in ({"num_hidden_layers": 1}, {"mlp_bias": False}):
        families.write_without_torch("llama", tmp_path, **changes)
        refused(tmp_path, "leaves no place for: model.layers")
    families.write_without_torch("llama", tmp_path)
    others = dict.fromkeys(("model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"), np.ones(4, "f"))
    file = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | others, file)
    assert read_architecture(str(tmp_path)).base_num_decoder_layers == 2


def test_a_file_that_is_too_large_or_names_an_id_outside_the_vocabulary(folder):
    chat.write_tokenizer(folder, bos_token="", bos_token_id=-1)
    with pytest.raises(headrace.SettingsError, match="bos_token_id=-1"):
        headrace.load_tokenizer(folder)
    os.truncate(folder / "config.json", 4 << 30)
    refused(folder, "over the limit")
    with pytest.raises(headrace.SettingsError, match="over the limit"):
        headrace.load_tokenizer(folder / "config.json")


@pytest.mark.parametrize(
    "name", ["model.safetensors", INDEX_FILE, PARTS[1], "config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_a_git_lfs_pointer_is_named_as_not_downloaded(folder, name):
    chat.write_tokenizer(folder)
    if name in (INDEX_FILE, *PARTS):
        split_in_two(folder)
    (folder / name).write_text(corpus.LFS_POINTER)
    for load, path in ((headrace.load_tokenizer, folder / name), (read_templates, folder / name)):
        with pytest.raises(headrace.SettingsError, match=f"{name} is not downloaded.*git lfs pull"):
            load(str(path))
    with pytest.raises(headrace.SettingsError, match=f"{name} is not downloaded"):
        read_architecture(str(folder))
        headrace.load_tokenizer(folder)


def test_a_pointer_that_nothing_reads_is_named_and_not_kept_for_an_export(folder, caplog):
    (chat.write_tokenizer(folder) / "tokenizer.model").write_text(corpus.LFS_POINTER)
    assert {*origin_files(str(folder), "")} == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert "tokenizer.model is not downloaded" in caplog.text


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The snapshot of some/model, as `hf download` leaves it: with no note of the files that the model lacks."""
    repository = tmp_path / "hub/models--some--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository / "snapshots" / ("a" * 40)


def test_a_cached_model_in_several_files_loads_offline(cached, tokenizer_path):
    theirs = families.write_without_torch("mistral", cached, tie_word_embeddings=True)  # with a head of its own
    split_in_two(cached)
    np.testing.assert_allclose(families.sampled(packed_logits("some/model")), theirs, atol=1e-3)
    shutil.copy(tokenizer_path, cached / "tokenizer.model")
    assert headrace.load_tokenizer("some/model").type == "sentencepiece"
    chat.write_tokenizer(cached, bos_token="")
    assert headrace.load_tokenizer("some/model").fingerprint == headrace.load_tokenizer(cached).fingerprint

    (cached / PARTS[1]).unlink()
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cached.parents[2])}
    script = "from tpu_jobs.huggingface.sources import read_architecture; read_architecture('some/model')"
    error = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | offline, capture_output=True, text=True
    ).stderr
    assert f"has no {PARTS[1]}" in error and "hf download some/model" in error
    with pytest.raises(headrace.TransientError, match="not cached"):
        read_architecture("another/model")


def test_so_do_its_weights_when_the_hub_does_not_answer(cached, monkeypatch):
    families.write_without_torch("qwen3", cached)
    weight_map = split_in_two(cached)
    silent = f"http://127.0.0.1:{free_port()}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", silent)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's tries
    assert tensors_of("some/model").keys() == weight_map.keys()
