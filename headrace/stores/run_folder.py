"""The names of what a run keeps."""

import json
from typing import Any

from headrace import storage

# A bucket cannot rename a folder, so there Orbax marks a finished checkpoint with this file.
_COMMIT_MARK = "commit_success.txt"


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.settings = f"{path}/settings.yaml"
        self.manifest = f"{path}/manifest.json"
        self.token_manifest = f"{path}/token_manifest.json"
        self.tokenizer = f"{path}/tokenizer"
        self.tokenizer_report = f"{path}/tokenizer/report.json"
        self.record = f"{path}/run.json"
        self.plan = f"{path}/plan.json"
        self.checkpoints = f"{path}/checkpoints"
        self.metrics = f"{path}/metrics.jsonl"
        self.evaluations = f"{path}/evaluations.jsonl"
        self.tensorboard = f"{path}/tensorboard"
        self.jobs = f"{path}/jobs"
        self.summary = f"{path}/summary.json"
        self.report = f"{path}/report.html"

    def checkpoint_steps(self) -> list[int]:
        """The whole checkpoints, each named by the number of steps done."""
        steps = sorted(int(name) for name in storage.list_folder(self.checkpoints).folders if name.isdecimal())
        if not storage.in_bucket(self.path):
            return steps
        return [step for step in steps if storage.stat(f"{self.checkpoints}/{step}/{_COMMIT_MARK}")]


def read_lines(path: str) -> list[dict[str, Any]]:
    """A JSON Lines file, less a last line that a kill left unfinished."""
    return [json.loads(line) for line in storage.read_from(path, 0).split(b"\n")[:-1]]
