"""A model's line: the runs that it descends from, as their registries and their folders know them."""

import functools
from typing import NamedTuple

from headrace import model_files, storage
from headrace.datasets.manifest import Manifest
from headrace.registry import Candidate, Lineage, Registry, records_in
from headrace.run_folder import RunFolder
from tpu_jobs.huggingface.sources import split_checkpoint
from tpu_jobs.run_record import RunRecord


class Ancestor(NamedTuple):
    folder: RunFolder  # which may be gone
    step: int | None
    lineage: Lineage
    registry: Registry | None = None
    candidate: Candidate | None = None

    @classmethod
    def of(cls, registry: Registry, candidate: Candidate) -> "Ancestor":
        return cls(registry.run_folder(candidate), candidate.step, candidate.lineage, registry, candidate)

    @property
    def run_name(self) -> str:
        return self.folder.path.rpartition("/")[2]


def lineage_of(folder: RunFolder) -> Lineage:
    record, manifest = RunRecord.load(folder.record), Manifest.load(folder.manifest)
    return Lineage(
        data=manifest.train.name,
        data_fingerprint=manifest.content_fingerprint,
        tokenizer_fingerprint=record.tokenizer_fingerprint,
        code_version=record.code_version,
        parent=record.settings["load_full_state_path"] or record.settings["load_parameters_path"],
        settings=record.settings,
    )


def _candidates_in(base: str) -> dict[str, Ancestor]:
    registries = ((Registry(base, model), records) for model, records in records_in(base).items())
    return {x.run_name: Ancestor.of(registry, x) for registry, records in registries for x in records.candidates}


def ancestors_of(start: str) -> tuple[list[Ancestor], str]:
    """The run at this path and those before it, newest first, and what the oldest started from.
    The registry still knows a night whose folder has been pruned, or whose parents were moved with it."""
    candidates_in = functools.cache(_candidates_in)
    base = split_checkpoint(start)[0].path.rpartition("/")[0]
    line: dict[str, Ancestor] = {}
    while start and not model_files.on_hub(start):
        folder, step = split_checkpoint(start)
        if folder.path in line:
            break
        its_base, _, name = folder.path.rpartition("/")
        is_there = storage.stat(folder.record)
        known = (None if is_there else candidates_in(base).get(name)) or candidates_in(its_base).get(name)
        if known:
            line[folder.path] = known._replace(step=step or known.step)
        elif is_there:
            line[folder.path] = Ancestor(folder, step, lineage_of(folder))
        else:
            break
        start = line[folder.path].lineage.parent
    return [*line.values()], start
