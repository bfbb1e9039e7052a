"""What 0.2.0 was the first to store. It lies beside the first story, in a folder of its own."""

import contextlib
import json
import pathlib
from unittest import mock

from tests.releases.story import ROOT, SETTINGS, documents

HOME = f"{ROOT}/second"
RUNS = f"{HOME}/runs"
_SMALL = {key: value for key, value in SETTINGS.items() if key not in ("dataset_path", "pretokenize")}
_SHARED = _SMALL | {"base_output_directory": RUNS, "max_num_checkpoints_to_keep": 1}
NIGHTS = _SHARED | {
    "grain_train_files": f"{HOME}/feed/*",
    "eval_sets": f"mill={HOME}/held-out.jsonl",
    "model_name": "nightly",
    "steps": 4,
    "learning_rate": 0.05,
    "deduplicate": "near",
    "decontaminate": True,
    "on_bad_data": "skip",
    "promotion_tolerance": 1,
}
MUON = _SHARED | {"grain_train_files": f"{HOME}/feed/1*", "holdout_fraction": 0.2, "opt_type": "muon"}
MUON |= {"learning_rate_schedule_steps": 6}
TUNING = ("tune", "tiny", "--vary", "steps=3,6")
CHAT = {
    "load_parameters_path": f"{HOME}/open-model",
    "grain_train_files": f"{HOME}/chats.jsonl",
    "use_sft": True,
    "base_output_directory": RUNS,
    "max_target_length": 64,
    "sample_prompt": "",
    "enable_tensorboard": False,
    "run_name": "chat",
}
PLANNED = _SHARED | {"grain_train_files": f"{HOME}/feed/1*", "run_name": "planned", "learning_rate_schedule_steps": 4}
PLANNED |= {"remat_policy": "auto", "accelerator_type": "v5p-8"}
ALERTED = NIGHTS | {"alert_block": "slack-webhook/team"}
CACHE, OWN_CACHE = f"{RUNS}/.cache", f"{HOME}/own-cache"


def curate_table(drops):
    """Parquet that needs a copy, with a rule whose verdicts are kept."""
    import headrace

    manifest = headrace.discover(headrace.DataOptions(grain_train_files=f"{HOME}/table.parquet"))
    return headrace.curate(manifest, rules=[headrace.Rule("seventh", drops, version=1)], cache_dir=CACHE)


@contextlib.contextmanager
def on_the_story_s_machine():
    """With its own cache, and a compiler."""
    from headrace.cache import Cache
    from tests.support.compiler import compiler_stood_in

    with mock.patch("tpu_jobs.compiling.choosing.Cache", lambda: Cache(OWN_CACHE)), compiler_stood_in() as compiler:
        yield compiler


def _tell_of_stand_ins():
    """What only a compiler or a notification service brings about."""
    from configs.loader import load_config
    from flows.serving.alerts import send_failure
    from tests.support.in_process import headrace_in_process

    with on_the_story_s_machine():
        headrace_in_process("train", "tiny", **PLANNED, steps=2).ok()
    with mock.patch("flows.serving.alerts._notify") as notify:
        headrace_in_process("retrain", "tiny", **ALERTED).ok()
        assert "quarantine" in notify.call_args.args[1].subject
        notify.side_effect = ConnectionError
        send_failure(load_config(["tiny", *(f"{key}={value}" for key, value in ALERTED.items())]), "No disk.", False)


def deliver(name, texts):
    from headrace import storage
    from tests.support import corpus

    content = "".join(f"{json.dumps({'text': text})}\n" for text in texts).encode()
    storage.write(f"{HOME}/{name}", corpus.COMPRESSIONS.get(pathlib.Path(name).suffix, bytes)(content))


def tell(emulator, scratch):
    from configs.loader import load_config
    from headrace import storage
    from tasks.starting.naming import claim_name
    from tests.support import chat, corpus, families
    from tests.support.commands import headrace

    deliver("held-out.jsonl", documents(30, 1))
    deliver("feed/1.jsonl.zst", [*documents(80, 2), *documents(5, 2)])
    assert headrace("retrain", "tiny", **NIGHTS).ok()["promotion"] == "promoted"
    deliver("feed/2.jsonl.zst", documents(40, 3))
    storage.write(f"{HOME}/feed/3.jsonl", b'{"text": "water wheel"}\n{"text": "cut\n{"text": "mill race"}\n')
    for promotion in ("promoted", None):
        assert headrace("retrain", "tiny", **NIGHTS).ok()["promotion"] == promotion

    tracked = {"WANDB_DIR": scratch}
    headrace(*TUNING, **MUON, run_name="muon", trackers="wandb", env=tracked).ok()
    headrace("evaluate", f"{RUNS}/muon-steps-6", eval_sets=NIGHTS["eval_sets"]).ok()
    headrace("train", "tiny", **MUON | {"steps": 20, "learning_rate": 1e15}, run_name="ruined").refused(1)

    model = chat.write_tokenizer(pathlib.Path(scratch, "open-model"), chat.stock("brackets"))
    families.write_without_torch("qwen3", model)
    emulator.upload(model, CHAT["load_parameters_path"])
    chats = (json.dumps({"messages": chat.turns(text[:20], "mill")}) for text in documents(40, 4))
    storage.write(CHAT["grain_train_files"], "\n".join(chats).encode())
    claim_name(load_config(["tiny", *(f"{key}={value}" for key, value in CHAT.items())]), "chat", "its flow run")
    headrace("train", "tiny", **CHAT, steps=2).ok()

    table = corpus.write_shard(f"{scratch}/table.parquet", ["mill", "race"] * 2500 + ["7"], "parquet", "", 5001)
    storage.write(f"{HOME}/table.parquet", pathlib.Path(table).read_bytes())
    assert curate_table(lambda text: text == "7").removed == {"seventh": 1}
    _tell_of_stand_ins()
