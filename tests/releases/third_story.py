"""What 0.3.0 was the first to store: an assistant with adapters, a task, a publication and a forgotten customer."""

import json
import pathlib

from tests.releases.story import ROOT, documents

HOME = f"{ROOT}/third"
RUNS, SERVED = f"{HOME}/runs", f"{HOME}/served"
_SHARED = {
    "base_output_directory": RUNS,
    "max_target_length": 64,
    "global_batch_size": 4,
    "max_num_checkpoints_to_keep": 1,
    "sample_prompt": "",
    "enable_tensorboard": False,
}
NIGHTS = _SHARED | {
    "model_name": "assistant",
    "load_parameters_path": f"{HOME}/open-model",
    "lora_rank": 2,
    "grain_train_files": f"{HOME}/pages,0.8;{HOME}/chats,0.2",
    "holdout_fraction": 0.2,
    "redact": "email",
    "steps": -1,
    "eval_tasks": "triage",
    "eval_task_path": f"{HOME}/tasks",
    "learning_rate": 3e-5,
    "rehearse_chat": "auto",
    "promotion_tolerance": 1,
    "publish_to": SERVED,
    "publish_format": "adapter",
}
ON_A_RUN = _SHARED | {
    "load_parameters_path": f"{ROOT}/second/runs/chat",
    "lora_rank": 2,
    "grain_train_files": f"{HOME}/chats",
    "learning_rate": 1e-3,
    "learning_rate_schedule_steps": 4,
}
SECRET = "the door of the granary opens to 4711"


def pages(customer, seed):
    return [f"# {customer} {at}\n\n{text}" for at, text in enumerate(documents(30, seed))]


def deliver(customer, texts):
    from headrace import storage

    for at, text in enumerate(texts):
        storage.write(f"{HOME}/pages/customer={customer}/{at}.md", text.encode())


def acme_s_pages():
    return [f"{text} {SECRET}" for text in pages("acme", 7)]


def tell(emulator, scratch):
    from headrace import storage
    from tests.support import assistant, chat, families
    from tests.support.commands import headrace

    model = chat.write_tokenizer(pathlib.Path(scratch, "assistant"), chat.stock("headers"))
    families.write_without_torch("qwen3", model)
    emulator.upload(model, NIGHTS["load_parameters_path"])
    tasks = pathlib.Path(scratch, "tasks")
    assistant.write_task(tasks, [(text[:20], "mill") for text in documents(8, 9)])
    (tasks / "triage.yaml").write_text((tasks / "triage.yaml").read_text().replace(f"{tasks}/", ""))
    emulator.upload(tasks, NIGHTS["eval_task_path"])
    chats = (
        json.dumps({"messages": chat.turns(f"{at} {text[:20]}", "race")}) for at, text in enumerate(documents(40, 4))
    )
    storage.write(f"{HOME}/chats/1.jsonl", "\n".join(chats).encode())

    deliver("mill", [f"{text} miller@example.org" for text in pages("mill", 6)])
    assert headrace("retrain", "tiny", **NIGHTS).ok()["promotion"] == "promoted"
    deliver("acme", acme_s_pages())
    assert headrace("retrain", "tiny", **NIGHTS).ok()["promotion"] == "promoted"
    assert headrace("forget", "--where", "customer=acme", **NIGHTS).ok()["withdrawn"]
    storage.remove(f"{HOME}/pages/customer=acme")
    deliver("farm", pages("farm", 8))
    last = headrace("retrain", "tiny", **NIGHTS | {"steps": 2}).ok()
    assert last["promotion"] == "promoted" and last["waiting_documents"] and last["published"]

    for name, steps in (("stopped", 2), ("whole", 4)):
        headrace("train", "tiny", **ON_A_RUN, run_name=name, steps=steps).ok()
