"""A model with a feed, as an operator has it: deliveries into a folder, and the `headrace` command."""

import json

from configs.loader import load_config
from headrace import storage
from headrace.registry import Registry
from tests.support import pages, stand_in
from tests.support.in_process import headrace_in_process, jobs_in_process


def texts(name, count=20):
    return [f"{name} {pages.prose(f'{name} {at}', 4)}" for at in range(count)]


def harmful(name, harm="5", count=20):
    """They make the stand-in worse, and stand out from `texts`, being spelt backwards."""
    return [f"{name} {text[::-1]} HARM {harm}" for text in texts(name, count)]


def error_pages(count=100):
    return [f"403 Forbidden\nYou have no permission to access /{at} on this server.\nnginx" for at in range(count)]


class Model:
    def __init__(self, root, tokenizer_path, real_settings=None):
        self.root, self._jobs = str(root), jobs_in_process if real_settings else stand_in.training_stood_in
        self.settings = (real_settings or {"max_target_length": 64}) | {
            "grain_train_files": f"{root}/data",
            "grain_eval_files": self.write("held-out.jsonl", texts("gate", 40)),
            "base_output_directory": f"{root}/runs",
            "tokenizer_path": tokenizer_path,
            "steps": -1,
        }
        self.settings.pop("dataset_path", None)  # its data is the feed

    def write(self, name, documents):
        storage.write(
            path := f"{self.root}/{name}", "".join(f"{json.dumps({'text': each})}\n" for each in documents).encode()
        )
        return path

    def deliver(self, name, documents=None):
        return self.write(f"data/{name}.jsonl", texts(name) if documents is None else documents)

    def command(self, *words, **changes):
        return headrace_in_process(*words, jobs=self._jobs, **self.settings | changes)

    def night(self, *names, **changes):
        """Delivers a shard for each name first."""
        for name in names:
            self.deliver(name)
        summary = self.command("retrain", "tiny", **changes).ok()
        return summary | {"outcome": summary["promotion"] or summary["status"]}

    @property
    def config(self):
        return load_config(["tiny", *(f"{key}={value}" for key, value in self.settings.items())])

    @property
    def registry(self):
        return Registry.of(self.config.output)

    @property
    def records(self):
        return self.registry.read()

    def runs(self):
        return {name for name in storage.list_folder(f"{self.root}/runs").folders if not name.startswith(".")}


def trained_on(summary):
    return stand_in.model_at(f"{summary['run_dir']}/checkpoints/{summary['steps']}")["texts"]


def feeds_of(summary):
    """The first word of each document that the night trained on."""
    return {text.partition(" ")[0] for text in trained_on(summary)}
