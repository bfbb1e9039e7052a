"""A micro model that learns a task from conversations beside documents, and lm-eval's task for it."""

import random

import yaml

from tests.support import chat, corpus
from tests.support.in_process import headrace_in_process
from tests.support.releases import WITH_ADAMW

ANSWERS = {"class": "yes", "module": "no"}


def exchanges(count, seed, answers=ANSWERS):
    """The last word of a question decides its answer."""
    rng = random.Random(seed)
    words = sorted({word for text in corpus.documents(100) for word in text.split() if word.isalpha()})
    kinds = [[*ANSWERS][at % 2] for at in range(count)]
    return [(f"{' '.join(rng.choices(words, k=2))} {kind}", answers[kind]) for kind in kinds]


def write_chats(path, pairs):
    path.parent.mkdir(parents=True, exist_ok=True)
    return chat.write_lines(path, ({"messages": chat.turns(*each)} for each in pairs))


def write_task(folder, pairs):
    folder.mkdir(exist_ok=True)
    rows = chat.write_lines(folder / "rows.jsonl", ({"q": asked, "a": said} for asked, said in pairs))
    task = {"task": "triage", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": rows}}}
    task |= {"test_split": "test", "output_type": "generate_until", "doc_to_text": "{{q}}", "doc_to_target": "{{a}}"}
    task |= {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}, "metric_list": [{"metric": "exact_match"}]}
    (folder / "triage.yaml").write_text(yaml.safe_dump(task))
    return {"eval_tasks": "triage", "eval_task_path": folder}


class Assistant:
    def __init__(self, root, micro):
        self.root, self._deliveries = root, 0
        self.settings = {key: value for key, value in micro.items() if key != "dataset_path"} | {
            "grain_train_files": f"{root}/docs,0.9;{root}/chats,0.1",
            "tokenizer_path": chat.write_tokenizer(root / "tokenizer", chat.stock("headers")),
            "base_output_directory": root / "runs",
            "steps": -1,
            "learning_rate": 1e-2,
            **WITH_ADAMW,  # as the open model that this one stands for
            "holdout_fraction": 0.1,
            "promotion_tolerance": 0.05,
        }
        self._documents = iter(dict.fromkeys(corpus.documents(3000)))

    def deliver(self, documents=0, chats=()):
        """Returns the path of the conversations."""
        self._deliveries += 1
        if documents:
            texts = [next(self._documents) for _ in range(documents)]
            corpus.write_shard(self.root / f"docs/{self._deliveries}.jsonl", texts, "jsonl")
        return write_chats(self.root / f"chats/{self._deliveries}.jsonl", chats) if chats else None

    def command(self, *words, **changes):
        return headrace_in_process(*words, **self.settings | changes)

    def night(self, **changes):
        return self.command("retrain", "tiny", **changes).ok()
