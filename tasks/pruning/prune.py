"""Removes a model's old runs, and what only they needed in the registry and the cache."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache, entries_named_in
from headrace.errors import counted
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.stores.registry import Registry
from headrace.stores.run_folder import RunFolder
from tasks.pruning.cache_use import CacheUse, uses_of
from tasks.pruning.runs import folders_in, live_job, old_runs, remove_run
from tasks.retraining.judging import best_first
from tpu_jobs.records.job_folder import JobFolder
from tpu_jobs.records.spec import JobSpec

log = logging.getLogger(__name__)


class Pruned(NamedTuple):
    runs: list[str]
    others: list[str]  # cache entries, and files of the registry
    bytes: int
    dry_run: bool

    @property
    def removed(self) -> list[str]:
        return self.runs + self.others

    @property
    def headline(self) -> str:
        what = f"{counted(len(self.runs), 'run')} and {counted(len(self.others), 'other item')}"
        return f"{'Would remove' if self.dry_run else 'Removed'} {what}, {self.bytes / 1e6:,.1f} MB."


def _text(path: str) -> str:
    return storage.read_from(path, 0).decode(errors="replace")


def _paths_in(config: RunConfig) -> list[str]:
    return [
        each
        for value in config.flat().values()
        for each in (value if isinstance(value, list) else [value])
        if isinstance(each, str)
    ]


def _read_by(job: JobFolder) -> list[str]:
    return [job.path, *_paths_in(JobSpec.load(job.spec).config)]


def _unneeded_registry_files(registry: Registry, kept_runs: set[str]) -> Iterator[str]:
    records = registry.read()
    kept = [each for each in records.candidates if each.run_name in kept_runs or each.id in records.promotions[-2:]]
    hashes = kept_runs | {each.run_name for candidate in kept for each in records.line_of(candidate)}
    hashes |= {each.run_name for each in records.candidates if each.decision == "rolled_back"}
    hashes |= {each.hashes.name for each in records.quarantine if each.hashes}
    yield from (file.path for file in storage.list_folder(registry.hashes).files if file.name[:-4] not in hashes)

    rivals = [*kept]
    for champion in (each for each in kept if each.id in records.promotions):  # or what a rollback makes one
        then = records.replace(promotions=records.promotions[: records.promotions.index(champion.id) + 1])
        rivals += [best for gate in records.gates.values() for best in best_first(then, gate, champion.scoring)[:1]]
    prefixes = tuple(f"{name}-" for name in kept_runs | {each.run_name for each in rivals})
    yield from (file.path for file in storage.list_folder(registry.scores).files if not file.name.startswith(prefixes))


def _unneeded_cache(cache: Cache, uses: list[CacheUse], folders: list[RunFolder], paths: list[str]) -> list[str]:
    """A run's own files name what it reads, also if an earlier release made it. So does an entry's result."""
    threads = IO_THREADS if storage.in_bucket(cache.folder) else 1
    files = [path for each in folders for path in (each.settings, each.manifest, each.token_manifest)]
    named = map_in_threads(lambda path: entries_named_in(_text(path)), files, threads)
    needed = entries_named_in("\n".join(paths)).union(*named, *(use.entries for use in uses))
    found = cache.entry_names()
    results = [f"{cache.folder}/{name}/result.json" for name in found if name in needed]
    needed = needed.union(*map_in_threads(lambda path: entries_named_in(_text(path)), results, threads))
    return [f"{cache.folder}/{name}" for name in found if name not in needed]


def _size(path: str) -> int:
    return file.size if (file := storage.stat(path)) else sum(each.size for each in storage.files_under(path))


def prune(config: RunConfig, dry_run: bool = False) -> Pruned:
    cache, folders = Cache(config.cache_dir), folders_in(config.output.base_output_directory)
    uses, scoring = uses_of(cache.folder), folders_in(f"{cache.folder}/scoring-jobs")
    live_uses = [use for use in uses.values() if use.is_live]
    every = {
        each.path: each for each in (*folders, *scoring, *(RunFolder(use.run_dir) for use in live_uses if use.run_dir))
    }
    jobs = {path: job for path, job in zip(every, map_in_threads(live_job, [*every.values()]), strict=True) if job}
    in_use = [path for job in jobs.values() for path in _read_by(job)] + _paths_in(config)
    in_use += [path for use in live_uses for path in (use.run_dir, use.starting_model)]

    old = old_runs(config, folders, in_use)
    gone = {each.path for each in old}
    kept = [each for each in folders if each.path not in gone]
    others: list[str] = []
    if any(use.run_dir not in jobs for use in live_uses):
        log.warning("Another run is preparing its data, so the cache is left as it is for now.")
    else:
        exists = {
            path: bool(use.run_dir) and use.run_dir not in gone and any(storage.list_folder(use.run_dir))
            for path, use in uses.items()
        }
        others += _unneeded_registry_files(config.registry, {each.path.rpartition("/")[2] for each in kept})
        readers = kept + [every[path] for path in jobs]
        others += _unneeded_cache(cache, [use for path, use in uses.items() if exists[path]], readers, in_use)
        others += [path for path in uses if not exists[path]]
    pruned = Pruned([each.path for each in old], others, sum(map_in_threads(_size, [*gone, *others])), dry_run)
    if not dry_run:
        for folder in old:
            remove_run(folder)
        map_in_threads(_remove, others, IO_THREADS // 8)
    return pruned


def _remove(path: str) -> None:
    if result := storage.stat(f"{path}/result.json"):
        storage.remove(result.path)  # first, so that half an entry is a miss
    storage.remove(path)
