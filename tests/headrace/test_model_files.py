import pytest

from headrace import model_files
from headrace.errors import TransientError
from tests.support.meters import heard


def test_a_download_moves_a_meter_and_draws_no_bar_of_its_own(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    try:
        with heard() as steps:
            content = model_files.read("openai-community/gpt2", "tokenizer.json")
    except TransientError:
        pytest.skip("the Hugging Face hub cannot be reached")
    assert steps["downloading tokenizer.json"][-1][1:3] == (len(content), len(content))
    assert "%" not in capfd.readouterr().err
