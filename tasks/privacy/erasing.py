"""Lists and removes what holds forgotten documents in Headrace's own folders. It goes by what is there, so it can be
done again after a kill."""

import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache, entries_named_in
from headrace.formats.hashing import are_among
from headrace.registry import Records, Registry, records_in
from headrace.run_folder import RunFolder
from tasks.reports.summary import RunSummary
from tasks.retraining import publish
from tasks.retraining.hashes import WITHHELD, Hashes, HashFiles
from tasks.retraining.prune import remove_entry, remove_run, unpinned_gate_sets
from tasks.runners import cache_use

_KINDS_WITHOUT_TEXT = ("builtin", "checksums", "compile-times", "document-folders", "fit")


class Erasure(NamedTuple):
    runs: list[str]
    published: list[str]
    quoting: list[RunFolder]  # runs that stay, and whose reports quote what curation removed
    files: list[str]
    cached: dict[str, list[str]]  # by the cache's folder
    spared: list[str]  # tokenizers in the cache that a `tokenizer_path` names

    @property
    def paths(self) -> list[str]:
        cached = [path for paths in self.cached.values() for path in paths]
        return [*self.runs, *self.published, *(each.report for each in self.quoting), *self.files, *cached]


def _with_text(cache: Cache) -> Iterator[str]:
    """Text may lie there as tokens or as a tokenizer's pieces, so no entry is judged by its content."""
    for name in cache.entry_names():
        folder = f"{cache.folder}/{name}"
        if name.startswith("documents/"):  # a bundle's list of files stays, as manifests and the quarantine name it
            yield from (each.path for each in storage.list_folder(folder).files if "texts-" in each.name)
        elif not name.startswith(_KINDS_WITHOUT_TEXT):
            yield folder


def _quotes(folder: RunFolder) -> bool:
    summary = RunSummary.load_if_present(folder.summary)
    examples = summary.stages.get("curate", {}).get("examples", {}) if summary else {}
    return any(not isinstance(each, dict) or "text" in each for of_rule in examples.values() for each in of_rule)


def _remove_quotations(folder: RunFolder) -> None:
    summary = RunSummary.load(folder.summary)
    storage.remove(folder.report)  # first, since the summary tells that it has to go
    summary.replace(stages=summary.stages | {"curate": summary.stages["curate"] | {"examples": {}}}).save(
        folder.summary
    )


def _was_withheld(registry: Registry, ban: Hashes) -> bool:
    """Then a night's copy of its data may hold it, though no step has read it."""
    files = HashFiles(registry.hashes)
    names = (each for each in files.names if each.endswith(WITHHELD))
    return any(are_among(part, ban).any() for part in files.read(files.whole(names)))


def find_copies(
    config: RunConfig, records: Records, ban: Hashes, tainted: Collection[str], own_runs: Collection[RunFolder]
) -> Erasure:
    """`records` are the registry's once it has forgotten, and `tainted` the names of the runs that have to go."""
    registry = Registry.of(config.output)
    runs = [f"{registry.base}/{name}" for name in sorted(storage.list_folder(registry.base).folders) if name in tainted]
    kept = [each for each in own_runs if each.path not in runs]
    files = [*unpinned_gate_sets(registry, records)]
    if _was_withheld(registry, ban):
        files += [each.data for each in kept if any(storage.list_folder(each.data))]
    caches = {config.cache_dir, f"{registry.base}/.cache"}
    caches |= {each.lineage.settings["cache_dir"] for each in records.candidates} - {""}
    settings = [
        config.flat(),
        *(x.lineage.settings for its in records_in(registry.base).values() for x in its.candidates),
    ]
    named = {name for each in settings for name in entries_named_in(each["tokenizer_path"])}
    found = {folder: [*_with_text(Cache(folder))] for folder in sorted(caches)}
    spared = [path for paths in found.values() for path in paths if entries_named_in(path) & named]
    return Erasure(
        runs=runs,
        published=[*publish.withdrawn_publications(registry, config, records)],
        quoting=[*filter(_quotes, kept)],
        files=files,
        cached={folder: [path for path in paths if path not in spared] for folder, paths in found.items()},
        spared=spared,
    )


def erase(erasure: Erasure, config: RunConfig) -> tuple[publish.Publication, list[str]]:
    """Returns what is published now, and the paths in the cache that stay until a live run has ended."""
    registry = Registry.of(config.output)
    publication = publish.publish_champion(registry, publish.target_after_a_change(registry, config))
    with publish.publishing_alone(registry):
        publish.unpublish(registry, config, erasure.published)
        for path in erasure.published:
            remove_entry(path)
    for path in erasure.runs:
        place = os.path.realpath(path) if storage.is_local(path) else path  # somebody may have moved it to an archive
        remove_run(RunFolder(place))
        storage.remove(path)
    for folder in erasure.quoting:
        _remove_quotations(folder)
    for path in erasure.files:
        storage.remove(path)
    for cache_dir, paths in erasure.cached.items():
        cache_use.note_for_removal(cache_dir, paths)
    return publication, [path for cache_dir in erasure.cached for path in cache_use.remove_noted(cache_dir)]
