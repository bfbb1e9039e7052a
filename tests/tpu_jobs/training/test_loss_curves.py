"""The losses and batches of short runs from new weights, as loss_curves.json keeps them.

A change that is meant to move them writes the file again: run these tests with HEADRACE_WRITE_CURVES=1.
"""

import json
import os
import pathlib

import pytest

from tests.support import chat, corpus
from tests.support.commands import metrics
from tests.support.releases import WITH_ADAMW

CURVES = pathlib.Path(__file__).with_name("loss_curves.json")
TEXTS = corpus.documents(240, seed=7, mean_words=4)


def tuning_data(folder, name):
    asked = zip(TEXTS[::3], TEXTS[1::3], TEXTS[2::3])
    if name == "dpo":
        rows = [{"prompt": prompt, "chosen": one, "rejected": other} for prompt, one, other in asked]
    else:
        rows = [{"messages": chat.turns(prompt, answer)} for prompt, answer, _ in asked]
    return {
        "grain_train_files": chat.write_lines(folder / "rows.jsonl", rows),
        "tokenizer_path": chat.write_tokenizer(folder / "tokenizer", chat.stock("rewriting")),
        "use_dpo" if name == "dpo" else "use_sft": True,
        "max_target_length": 256,
        "num_epoch": 4,
    }


@pytest.mark.parametrize("name", ["adamw", "muon", "dpo", "chat", "recipe"])
def test_a_run_has_its_stored_curve(train, tmp_path, name):
    own = tuning_data(tmp_path, name) if name in ("dpo", "chat") else {"opt_type": name}
    own = {} if name == "recipe" else WITH_ADAMW | {"learning_rate": 3e-3} | own
    run = train(dtype="float32", global_batch_size=8, steps=16, **own).ok()["run_dir"]
    losses, digests = metrics(run, "loss"), metrics(run, "batch_digest")
    stored = json.loads(CURVES.read_text())
    if os.environ.get("HEADRACE_WRITE_CURVES"):
        stored[name] = {"losses": [round(each, 6) for each in losses], "batch_digests": digests}
        CURVES.write_text(json.dumps(stored, indent=1) + "\n")
    assert digests == stored[name]["batch_digests"]
    assert losses == pytest.approx(stored[name]["losses"], rel=2e-4)  # processors round differently
