"""What one run of a model's line was taught: from its ledger, or else from whatever it has left."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from headrace.cache import DamagedCacheError
from headrace.datasets.manifest import Manifest
from headrace.errors import DataError, SettingsError, counted
from headrace.formats.hashing import are_among
from headrace.privacy.bans import read_ban
from headrace.registry import Registry
from tasks.reports.lineage import Ancestor, ancestors_of
from tasks.reports.summary import RunSummary
from tasks.retraining.hashes import Hashes, HashFiles, joined
from tasks.retraining.ledger import GivenFile, all_documents, by_file, figures_of, read_ledger, split_by_file
from tasks.retraining.night import selection_of
from tasks.retraining.seen import is_unchanged, reached_hashes

_DATA_IS_GONE = (DataError, DamagedCacheError, FileNotFoundError)


class _Known(NamedTuple):
    files: list[GivenFile]
    given: Hashes | None = None
    is_by_file: bool = False  # whether `given` is in the order of `files`
    gap: str = ""  # where the records end


class Taught:
    def __init__(self, run: Ancestor) -> None:
        self.run = run
        self.figures: dict[str, Any] = {}
        self.files, self.given, self.is_by_file, self.gap = self._from_ledger() or self._from_what_is_left()

    def _from_ledger(self) -> _Known | None:
        run = self.run
        found = (run.registry and read_ledger(run.registry.ledger_of(run.run_name))) or read_ledger(run.folder.ledger)
        if not found:
            return None
        self.figures = found[0].figures
        return _Known([*found[0].files], found[1], is_by_file=True)

    def _seen_by_the_registry(self) -> Hashes | None:
        """Only a night's own count is whole. That of a run promoted by hand is of the files that were still there."""
        run = self.run
        files = HashFiles(run.registry.hashes) if run.registry and run.candidate and run.candidate.effort else None
        return joined(files.read(files.whole([run.run_name]))) if files and run.run_name in files else None

    def _from_what_is_left(self) -> _Known:
        folder, seen = self.run.folder, self._seen_by_the_registry()
        summary, manifest = RunSummary.load_if_present(folder.summary), Manifest.load_if_present(folder.manifest)
        self.figures = figures_of(summary.stages) if summary else {}
        if not manifest:
            known = "its documents, but not their files" if seen is not None else "neither its files nor its documents"
            return _Known([], seen, gap=f"It kept no ledger and its folder is gone, so the registry knows {known}.")
        selection = selection_of(folder)
        data = manifest.train
        if selection and selection.trained_on == "new":  # the others are its replay
            data = data.only(lambda shard: bool(shard.origin))
        if all(map(is_unchanged, data.shards)):
            with contextlib.suppress(*_DATA_IS_GONE):
                found = [*by_file(data, all_documents(data), c4=False)]
                files = [file for file, _ in found]
                gap = "It kept no ledger, so some files' content is not known." * any(not x.sha256 for x in files)
                return _Known(files, joined(hashes for _, hashes in found), True, gap)
        paths = {shard.origin or shard.file.path: None if shard.origin else shard.file.size for shard in data.shards}
        unknown = "its files' content is" if seen is not None else "its documents are"
        gap = f"It kept no ledger and its data has changed or gone, so {unknown} not known."
        return _Known([GivenFile(path, size, None, None, 0) for path, size in paths.items()], seen, gap=gap)

    @functools.cached_property
    def trained(self) -> Hashes | None:
        """Sorted: the documents that its steps reached. Where that can no longer be told, all that it was given."""
        seen = self._seen_by_the_registry()
        if seen is not None or self.given is None:
            return seen if seen is None else np.unique(seen)
        manifest = Manifest.load_if_present(self.run.folder.manifest)
        with contextlib.suppress(*_DATA_IS_GONE):
            if manifest and all(map(is_unchanged, manifest.train.shards)):
                reached = reached_hashes(self.run.folder, self.run.step or self.run.folder.steps_saved())
                return np.unique(self.given) if reached is None else reached
        self.gap = self.gap or "Its data has changed or gone, so all that it was given counts as trained on."
        return np.unique(self.given)

    def hashes_by_file(self) -> list[tuple[GivenFile, Hashes]]:
        return split_by_file(self.files, self.given) if self.given is not None and self.is_by_file else []

    def count_among(self, ban: Hashes) -> int | None:
        """A document that it was given counts, as its steps may have read a part of it. None if nobody can tell."""
        return None if self.given is None else len(np.unique(self.given[are_among(self.given, ban)]))


def require_nothing_forgotten(registry: Registry, path: str, use: str) -> None:
    """Of a model that is to join a line from outside. It may be a copy of a withdrawn one, or be tuned from one."""
    records = registry.read()
    for run in ancestors_of(path)[0] if records.ban else ():
        if run.candidate and run.candidate.decision == "withdrawn":
            fault = "was withdrawn"
        elif any(run.run_name in each.others for each in records.forgettings) and run.folder.path.startswith(
            registry.base
        ):
            fault = "was taught forgotten documents"
        elif run.candidate and run.registry and run.registry.path == registry.path:
            return  # `forget` has judged it and its line
        elif count := Taught(run).count_among(read_ban(registry.ban_path(records))):
            fault = f"was taught {counted(count, 'forgotten document')}"
        elif count is None and run.folder.is_night():
            fault = "is a night of which no registry has a record"
        else:
            continue
        raise SettingsError(
            f"{path} cannot be {use}: the model {registry.model_name} has had to forget, and {run.run_name} {fault}."
        )
