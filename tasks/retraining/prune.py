"""Removes a model's old runs, and what only they needed in the registry and the cache."""

import contextlib
import datetime
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache, entries_named_in
from headrace.errors import HeadraceError, counted, listed
from headrace.meter import Meter
from headrace.parallel import IO_THREADS, map_in_threads
from headrace.registry import Candidate, Records, Registry, records_in
from headrace.run_folder import RunFolder
from headrace.schema import DamagedFileError
from tasks.reports.summary import RunSummary
from tasks.retraining.hashes import BY_SHARD, GATE_RUNS, QUEUE, WITHHELD, HashFiles
from tasks.retraining.night import NightPlan
from tasks.retraining.publish import old_publications, publishing_alone
from tasks.runners.cache_use import CacheUse, uses_of
from tpu_jobs.exporting import LAST_FILE
from tpu_jobs.protocol.history import last_job
from tpu_jobs.protocol.job_folder import JobFolder
from tpu_jobs.protocol.spec import JobSpec
from tpu_jobs.watching.attempts import is_live, release_unwatched

log = logging.getLogger(__name__)


class Pruned(NamedTuple):
    runs: list[str]
    others: list[str]  # cache entries, files of the registry, and published models
    bytes: int
    dry_run: bool
    failed: dict[str, str]  # why, by path

    def require_whole(self) -> None:
        if self.failed:
            raise HeadraceError(f"Cannot remove {listed([f'{path} ({why})' for path, why in self.failed.items()], 3)}.")

    @property
    def removed(self) -> list[str]:
        return self.runs + self.others

    @property
    def headline(self) -> str:
        what = f"{counted(len(self.runs), 'run')} and {counted(len(self.others), 'other item')}"
        return f"{'Would remove' if self.dry_run else 'Removed'} {what}, {self.bytes / 1e6:,.1f} MB."


# The runs.


def folders_in(base: str) -> list[RunFolder]:
    return [RunFolder(f"{base}/{name}") for name in storage.list_folder(base).folders if not name.startswith(".")]


def _starting_model_if_unfinished(folder: RunFolder) -> str:
    """Of a run that somebody named and may start again. It needs that model until it has a checkpoint."""
    with contextlib.suppress(HeadraceError):
        is_unfinished = not folder.is_night() and not folder.checkpoint_steps()
        job = last_job(folder) if is_unfinished else None
        if job:
            return JobSpec.load(job.spec).config.model.starting_model
    return ""


def live_job(folder: RunFolder) -> JobFolder | None:
    job = last_job(folder)
    try:
        return job if job and is_live(job) else None
    except HeadraceError:  # nobody can tell, so it stays
        return job


def is_named_as_a_night(folder: RunFolder, model_name: str) -> bool:
    name = folder.path.rpartition("/")[2]
    return bool(re.fullmatch(rf"{re.escape(model_name)}-([0-9a-f]{{12}}(-\d+)?|\d{{8}}-\d{{6}}-[0-9a-f]{{6}})", name))


def _started_at(folder: RunFolder, model_name: str) -> float | None:
    """None unless retraining made it for this model: a run that somebody named is never removed."""
    if os.path.islink(folder.path):  # somebody has put it into an archive
        return None
    if not is_named_as_a_night(folder, model_name):
        return None
    mark = storage.stat(folder.retraining) or next(storage.files_under(folder.data), None)
    try:
        summary = RunSummary.load_if_present(folder.summary)
    except DamagedFileError:
        summary = None
    if summary and (mark or not storage.stat(folder.record)) and summary.model_name == model_name:
        return datetime.datetime.fromisoformat(summary.started_at).timestamp()
    return storage.written_at(mark) if mark else None


def _promoted_and_needed(base: str, folders: Iterable[RunFolder]) -> set[str]:
    """A promoted model may go only once a registry says that it is neither a champion nor what a rollback goes to."""
    known: set[str] = set()
    needed: set[str] = set()
    for records in records_in(base).values():
        known |= {f"{base}/{each.id}" for each in records.candidates}
        needed |= {f"{base}/{each.run_name}" for each in records.candidates if each.id in records.promotions[-2:]}
    unknown = (each for each in folders if any(each.checkpoint(step) not in known for step in each.pinned_steps()))
    return needed | {each.path for each in unknown}


def _is_in_use(folder: str, in_use: Iterable[str]) -> bool:
    """A setting may hold a path among other things, as a mixture does. In doubt the run stays."""
    return any(f"{folder}/" in f"{path}/" for path in in_use)


def old_runs(registry: Registry, keep: int | None, folders: list[RunFolder], in_use: list[str]) -> list[str]:
    """`in_use` are the paths that live runs read or write."""
    if not keep:
        return []
    times = map_in_threads(lambda folder: _started_at(folder, registry.model_name), folders)
    dated = [(time, folder.path) for time, folder in zip(times, folders, strict=True) if time]
    own = [path for _, path in sorted(dated, reverse=True)]
    needed = _promoted_and_needed(registry.base, map(RunFolder, own))
    decided = {registry.run_folder(each).path for each in registry.read().candidates}
    last_to_train = next((path for path in own if RunFolder(path).is_night()), None)
    if last_to_train and last_to_train not in decided:  # the next night may resume it
        needed.add(last_to_train)
    # Counted apart, or a few silent nights would push out every model.
    with_model = [path for path in own if path in decided or RunFolder(path).checkpoint_steps()]
    without_model = [path for path in own if path not in with_model]
    beyond = with_model[keep:] + without_model[keep:]
    unneeded = (path for path in beyond if path not in needed and not _is_in_use(path, in_use))
    return [path for path in unneeded if not RunFolder(path).base_steps()]


def remove_run(folder: RunFolder) -> None:
    """In an order that a kill cannot spoil: first it stops being a run, and last it stops being known as ours."""
    job = last_job(folder)
    if job and not storage.stat(job.outcome):
        release_unwatched(job)
    storage.remove(folder.record)
    for name in storage.list_folder(folder.path).folders:
        storage.remove(f"{folder.path}/{name}")
    storage.remove(folder.path)


# The registry's files.


def _audited(records: Records, kept_runs: set[str]) -> set[str]:
    """The runs that are kept, and all that a model which was ever promoted descends from."""
    by_id = {each.id: each for each in records.candidates}
    names = set(kept_runs)
    for each in reversed(records.candidates):  # children come first
        if each.decision not in ("rejected", "undecided") or each.run_name in names:
            names |= {each.run_name, by_id.get(each.parent_id, each).run_name}
    return names


def _unneeded_hashes(registry: Registry, records: Records, kept: list[Candidate], kept_runs: set[str]) -> list[str]:
    line = kept_runs | {each.run_name for candidate in kept for each in records.line_of(candidate)}
    line |= {each.run_name for each in records.candidates if each.decision == "rolled_back"}
    # What waits is known from the nights since the champion, or since the one that a rollback goes to.
    oldest = records.find(records.promotions[-2:][0]) if records.promotions else None
    queues = kept_runs | {each.run_name for each in (records.since(oldest) if oldest else ())}
    needed = {name + kind for name in line for kind in ("", WITHHELD, GATE_RUNS)} | {name + QUEUE for name in queues}
    needed |= {name + BY_SHARD for name in kept_runs} | _audited(records, kept_runs)
    needed |= {part.name for each in records.quarantine for part in each.hashes}
    return HashFiles(registry.hashes).paths_except(needed)


def _unneeded_scores(registry: Registry, records: Records, kept: list[Candidate], kept_runs: set[str]) -> Iterator[str]:
    rivals = list(kept)
    gates = [*records.gate_sets.values(), *itertools.chain(*records.outgrown.values())]
    for champion in (each for each in kept if each.id in records.promotions):  # or what a rollback makes one
        then = records.replace(promotions=records.promotions[: records.promotions.index(champion.id) + 1])
        rivals += filter(None, (then.best_on(gate, champion.scoring) for gate in gates))
        rivals += filter(None, (then.best_on_task(each.key, each.metric) for each in champion.task_scores))
    prefixes = tuple(f"{name}-" for name in kept_runs | {each.run_name for each in rivals})
    return (file.path for file in storage.list_folder(registry.scores).files if not file.name.startswith(prefixes))


def unpinned_gate_sets(registry: Registry, records: Records) -> Iterator[str]:
    """Those that have grown or were replaced since, and those of nights that were not promoted."""
    pinned = {gate.path(registry.folder) for gate in records.gate_sets.values()}
    files = storage.list_folder(registry.folder).files
    return (each.path for each in files if re.fullmatch(r"gate-\w+\.tfrecord", each.name) and each.path not in pinned)


def _unneeded_gate_sets(registry: Registry, records: Records, kept_runs: set[str]) -> Iterator[str]:
    found = [*unpinned_gate_sets(registry, records)]
    plans = (NightPlan.load_if_present(RunFolder(f"{registry.base}/{name}").retraining) for name in kept_runs if found)
    planned = {gate.path(registry.folder) for plan in plans if plan for gate in plan.gate_sets.values()}
    return (path for path in found if path not in planned)


def _unneeded_registry_files(registry: Registry, kept_runs: set[str]) -> Iterator[str]:
    records = registry.read()  # again, since another night may have added to it while the runs were looked at
    kept = [each for each in records.candidates if each.run_name in kept_runs or each.id in records.promotions[-2:]]
    yield from _unneeded_hashes(registry, records, kept, kept_runs)
    yield from _unneeded_scores(registry, records, kept, kept_runs)
    yield from _unneeded_gate_sets(registry, records, kept_runs)
    yield from map(registry.ledger_of, {*storage.list_folder(registry.ledgers).folders} - _audited(records, kept_runs))


# The cache.


def _paths_in(config: RunConfig) -> list[str]:
    """Every setting that is text, so that no path is missed."""
    values = (value if isinstance(value, list) else [value] for value in config.flat().values())
    return [each for each in itertools.chain(*values) if isinstance(each, str)]


def _unneeded_cache(cache: Cache, found: list[str], needed: set[str], folders: list[RunFolder]) -> list[str]:
    """A run's own files name what it reads, and so does an entry's result. They are searched and not loaded, so
    that one which is damaged, or of another release, still keeps its entries."""
    threads = storage.threads_for(cache.folder)

    def named_in(path: str) -> set[str]:
        return entries_named_in(storage.read_from(path, 0).decode(errors="replace"))

    of_runs = [path for each in folders for path in (each.settings, each.manifest, each.token_manifest)]
    needed = needed.union(*map_in_threads(named_in, of_runs, threads))
    results = [f"{cache.folder}/{name}/result.json" for name in found if name in needed]
    needed = needed.union(*map_in_threads(named_in, results, threads))
    return [f"{cache.folder}/{name}" for name in found if name not in needed]


class _Others(NamedTuple):
    """The commands that use the same folders, at one moment."""

    uses: dict[str, CacheUse]
    jobs: dict[str, JobFolder]  # the live ones, by their run's folder

    @classmethod
    def of(cls, cache: Cache, folders: list[RunFolder]) -> "_Others":
        uses = uses_of(cache.folder)
        of_live_uses = [RunFolder(use.run_dir) for use in uses.values() if use.is_live and use.run_dir]
        own = {each.path: each for each in (*folders, *folders_in(f"{cache.folder}/scoring-jobs"))}
        runs = own | {each.path: each for each in of_live_uses}

        def job_of(run: RunFolder) -> JobFolder | None:
            try:
                return live_job(run)
            except (HeadraceError, OSError):
                if run.path in own:
                    raise
                return None  # its live note alone keeps the whole cache

        jobs = zip(runs, map_in_threads(job_of, list(runs.values())), strict=True)
        return cls(uses, {path: job for path, job in jobs if job})

    @property
    def paths_in_use(self) -> list[str]:
        named = [path for use in self.uses.values() if use.is_live for path in (use.run_dir, use.starting_model)]
        for job in self.jobs.values():
            named += [job.path, *_paths_in(JobSpec.load(job.spec).config)]
        return named

    def may_still_ask_for_more(self, uses_now: dict[str, CacheUse]) -> bool:
        """Only a run whose job has started has all that it will read."""
        return any(
            path not in self.uses or (use.is_live and use.run_dir not in self.jobs) for path, use in uses_now.items()
        )


def _may_exist(run_dir: str) -> bool:
    """A run that shares the cache may lie in a bucket that this machine cannot read."""
    try:
        return any(storage.list_folder(run_dir))
    except (HeadraceError, OSError):
        return True


def _leftovers(config: RunConfig, others: _Others, kept: list[RunFolder], gone: list[str]) -> list[str]:
    cache = Cache(config.cache_dir)
    found = cache.entry_names()
    kept_runs = {each.path.rpartition("/")[2] for each in kept}
    of_registry = list(_unneeded_registry_files(Registry.of(config.output), kept_runs))
    stay = {
        path: use
        for path, use in others.uses.items()
        if use.run_dir and use.run_dir not in gone and _may_exist(use.run_dir)
    }
    needed = {name for path in others.paths_in_use + _paths_in(config) for name in entries_named_in(path)}
    needed |= {name for use in stay.values() for name in use.entries}
    of_cache = _unneeded_cache(cache, found, needed, [*kept, *map(RunFolder, others.jobs)])
    return [*of_registry, *of_cache, *(path for path in others.uses if path not in stay)]


# Removing them.


def _size(path: str) -> int:
    file = storage.stat(path)
    return file.size if file else sum(each.size for each in storage.files_under(path))


def remove_entry(path: str) -> None:
    for name in ("result.json", *LAST_FILE.values()):  # first, so that half an entry or an export counts as none
        if mark := storage.stat(f"{path}/{name}"):
            storage.remove(mark.path)
    storage.remove(path)


def _failures(remove: Callable[[str], None], paths: list[str]) -> dict[str, str]:
    def fault(path: str) -> str | None:
        try:
            remove(path)
        except (HeadraceError, OSError) as error:
            return str(error)
        return None

    meter = Meter("removing", len(paths), "folders")
    faults = zip(paths, map_in_threads(meter.counting(fault), paths, IO_THREADS // 8), strict=True)
    return {path: fault for path, fault in faults if fault}


def prune(config: RunConfig, dry_run: bool = False) -> Pruned:
    cache = Cache(config.cache_dir)
    registry = Registry.of(config.output)
    folders = folders_in(registry.base)
    others = _Others.of(cache, folders)
    in_use = [*others.paths_in_use, *_paths_in(config), *map_in_threads(_starting_model_if_unfinished, folders)]
    old = old_runs(registry, config.retraining.keep_runs, folders, in_use)
    leftovers = _leftovers(config, others, [each for each in folders if each.path not in old], old)
    published = [*old_publications(registry, config)]
    everything = old + leftovers + published
    size_of = Meter("measuring", len(everything), "folders").counting(_size)
    sizes = dict(zip(everything, map_in_threads(size_of, everything), strict=True))
    # Asked last, since a run may have started meanwhile.
    if others.may_still_ask_for_more(uses_of(cache.folder)):
        log.warning("Another run is preparing its data, so the cache is left as it is for now.")
        leftovers = []
    failed = (
        {} if dry_run else _failures(remove_entry, leftovers) | _failures(lambda path: remove_run(RunFolder(path)), old)
    )
    if published and not dry_run:
        with publishing_alone(registry):  # or a rollback could switch to one that is being removed
            published = [path for path in old_publications(registry, config) if path in sizes]
            failed |= _failures(remove_entry, published)
    leftovers += published
    old = [path for path in old if path not in failed]
    leftovers = [path for path in leftovers if path not in failed]
    return Pruned(old, leftovers, sum(sizes[path] for path in old + leftovers), dry_run, failed)
