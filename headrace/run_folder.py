"""The names of what a run keeps, how its JSON Lines are read, and the checksums of its checkpoints."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from headrace import storage
from headrace.meter import Meter
from headrace.parallel import map_in_threads
from headrace.schema import DamagedFileError, fingerprint

# A bucket cannot rename a folder, so there Orbax marks a finished checkpoint with this file.
COMMIT_MARK = "commit_success.txt"
PROGRESS_FILE = "progress/metadata"
_DAMAGE_MARK = "damaged.txt"
_CHECKSUMS = "checksums.txt"  # of each file of a checkpoint, kept in the checkpoint
_PART_OF_AN_ARRAY = re.compile(r".*/(\.zarray|[\d.]+)")
_READ_BYTES = 1 << 20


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
        self.pinned = f"{path}/pinned"
        self.base = f"{path}/base.json"  # of a run that trains adapters
        self.adapted = f"{path}/adapted"  # names the runs whose base is one of these checkpoints
        self.retraining = f"{path}/retraining.json"
        self.data = f"{path}/data"  # a night's new documents and its replay
        self.ledger = f"{path}/ledger"  # of the documents that it was given; a night's is in the registry
        self.origin = f"{path}/origin"  # the small files of a model or tokenizer from Hugging Face
        self.trials = f"{path}/trials.json"  # only in the folder of a tuning
        self.claim = f"{path}/flow_run.json"  # of a run that a deployment named
        self.tracking = f"{path}/tracking"
        self.rollbacks = f"{path}/rollbacks.json"
        self.rehearsal = f"{path}/rehearsal.json"  # a chat model's own answers, from before it was tuned
        self.scores = f"{path}/scores"
        self.metrics = f"{path}/metrics.jsonl"
        self.evaluations = f"{path}/evaluations.jsonl"
        self.tensorboard = f"{path}/tensorboard"
        self.jobs = f"{path}/jobs"
        self.summary = f"{path}/summary.json"
        self.report = f"{path}/report.html"

    def is_night(self) -> bool:
        """Whether retraining made this run."""
        return storage.stat(self.retraining) is not None

    def checkpoint_steps(self) -> list[int]:
        """The whole checkpoints, each named by the number of steps done."""
        steps = sorted(int(name) for name in storage.list_folder(self.checkpoints).folders if name.isdecimal())
        marks = [PROGRESS_FILE] if storage.is_local(self.path) else [PROGRESS_FILE, COMMIT_MARK]
        whole = (step for step in steps if all(storage.stat(f"{self.checkpoint(step)}/{mark}") for mark in marks))
        return [step for step in whole if not storage.stat(f"{self.checkpoint(step)}/{_DAMAGE_MARK}")]

    def steps_saved(self) -> int:
        """By the latest whole checkpoint."""
        return max(self.checkpoint_steps(), default=0)

    def checkpoint(self, step: int) -> str:
        return f"{self.checkpoints}/{step}"

    def set_aside(self, step: int, reason: str) -> None:
        """Keeps its files, but it no longer counts as a checkpoint."""
        storage.write(f"{self.checkpoint(step)}/{_DAMAGE_MARK}", reason.encode())

    def remove_checkpoints(self, steps: Iterable[int]) -> None:
        """All but those that must be kept."""
        for step in set(steps) - self.kept_steps():
            storage.remove(f"{self.checkpoint(step)}/{PROGRESS_FILE}")  # first, so that a kill leaves none half whole
            storage.remove(self.checkpoint(step))

    def pin(self, step: int, model_name: str) -> None:
        """Keeps a promoted checkpoint from being removed or written over."""
        storage.write(f"{self.pinned}/{step}", model_name.encode())

    def pinned_steps(self) -> set[int]:
        return {int(file.name) for file in storage.list_folder(self.pinned).files if file.name.isdecimal()}

    def beside(self, other: "RunFolder") -> "RunFolder":
        """Where the other is, if both were moved together."""
        return RunFolder(f"{self.path.rpartition('/')[0]}/{other.path.rpartition('/')[2]}")

    def mark_as_base(self, step: int, of: "RunFolder") -> None:
        """Keeps a checkpoint for as long as that run is there."""
        storage.write(f"{self.adapted}/{step}-{fingerprint(of.path)}", of.path.encode())

    def base_steps(self) -> set[int]:
        marks = (file for file in storage.list_folder(self.adapted).files if re.fullmatch(r"\d+-\w+", file.name))
        runs = ((mark, RunFolder(storage.read(mark.path).decode())) for mark in marks)
        needed = (mark for mark, run in runs if storage.stat(run.base) or storage.stat(self.beside(run).base))
        return {int(mark.name.partition("-")[0]) for mark in needed}

    def kept_steps(self) -> set[int]:
        return self.pinned_steps() | self.base_steps()

    def remove_unfinished_checkpoints(self) -> None:
        """What a kill during a save left. Only safe while no job runs."""
        whole = {str(step) for step in (*self.checkpoint_steps(), *self.kept_steps())}
        for name in storage.list_folder(self.checkpoints).folders:
            kept = name in whole or storage.stat(f"{self.checkpoints}/{name}/{_DAMAGE_MARK}")
            if not kept and (name.isdecimal() or "orbax-checkpoint-tmp" in name):
                storage.remove(f"{self.checkpoints}/{name}")


def stream_lines(path: str) -> Iterator[dict[str, Any]]:
    """A JSON Lines file, less a last line that a kill left unfinished."""
    offset, unfinished = 0, b""
    while content := storage.read_from(path, offset, _READ_BYTES):
        *lines, unfinished = (unfinished + content).split(b"\n")
        yield from map(json.loads, lines)
        offset += len(content)
        if len(content) < _READ_BYTES:
            return


class LineTail:
    """Follows a JSON Lines file that a job appends to, and cuts back when it resumes."""

    def __init__(self, path: str) -> None:
        self._path, self._offset, self._last_line = path, 0, b""
        self.restarts = 0

    def read(self) -> list[dict[str, Any]]:
        """Some of the new lines, or none at the end. After a cut it starts again, and counts that in `restarts`."""
        known = len(self._last_line)
        content = storage.read_from(self._path, self._offset - known, known + _READ_BYTES)
        if not content.startswith(self._last_line):
            self._offset, self._last_line = 0, b""
            self.restarts += 1
            return self.read()
        *lines, _ = content[known:].split(b"\n")
        if lines:
            self._offset += sum(len(line) + 1 for line in lines)
            self._last_line = lines[-1] + b"\n"
        return [*map(json.loads, lines)]


def read_lines(path: str) -> list[dict[str, Any]]:
    return [*stream_lines(path)]


def _files(checkpoint: str) -> dict[str, storage.File]:
    """Those of its items. Orbax changes its own files at the top while it commits."""
    items = (f"{checkpoint}/{name}" for name in storage.list_folder(checkpoint).folders)
    return {file.path.removeprefix(f"{checkpoint}/"): file for item in items for file in storage.files_under(item)}


def write_checksums(checkpoint: str) -> None:
    files = _files(checkpoint)
    lines = zip(map_in_threads(storage.checksum, [*files.values()]), files, strict=True)
    storage.write(f"{checkpoint}/{_CHECKSUMS}", "".join(f"{checksum} {name}\n" for checksum, name in lines).encode())


def stored_checksums(checkpoint: str) -> dict[str, str]:
    """By each file's path."""
    lines = storage.read_from(f"{checkpoint}/{_CHECKSUMS}", 0).decode(errors="replace").splitlines()
    return {f"{checkpoint}/{name}": checksum for checksum, _, name in (line.partition(" ") for line in lines)}


def _is_of_the_first_release(checkpoint: str) -> bool:
    """It wrote no checksums, and kept no health."""
    return b'"health"' not in storage.read_from(f"{checkpoint}/{PROGRESS_FILE}", 0)


def damage_in(checkpoint: str) -> str | None:
    """What is wrong with it."""
    damaged = f"The checkpoint {checkpoint} is damaged"
    if not storage.stat(f"{checkpoint}/{_CHECKSUMS}"):
        return None if _is_of_the_first_release(checkpoint) else f"{damaged}: {_CHECKSUMS} is missing."
    lines = storage.read(f"{checkpoint}/{_CHECKSUMS}").decode(errors="replace").splitlines()
    files = _files(checkpoint)
    unlisted = files.keys() - {line.partition(" ")[2] for line in lines}
    if arrays := sorted(filter(_PART_OF_AN_ARRAY.fullmatch, unlisted)):
        return f"{damaged}: {_CHECKSUMS} lacks {arrays[0]}."
    meter = Meter("checking the checkpoint", sum(file.size for file in files.values()))
    checksum_of = meter.counting(storage.checksum, lambda file: file.size)

    def fault(line: str) -> str | None:
        checksum, _, name = line.partition(" ")
        if name not in files:
            return f"{name} is missing"
        return None if checksum_of(files[name]) == checksum else f"{name} does not match its checksum"

    found = next(filter(None, map_in_threads(fault, lines)), None)
    meter.finish()  # a file that is not in the list is not read
    return found and f"{damaged}: {found}."


def require_intact(checkpoint: str) -> None:
    if damage := damage_in(checkpoint):
        raise DamagedFileError(f"{damage} Restore it from a copy, or use an earlier one.")
