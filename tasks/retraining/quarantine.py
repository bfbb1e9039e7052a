"""A model's quarantine: putting shards in, keeping them out of the data, listing them and freeing them.

`delivery.py` finds the shards that are damaged, and `screening.py` those that are junk or to blame for a rejection.
"""

import collections
from collections.abc import Collection, Mapping, Sequence

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache
from headrace.datasets.document_folder import without_files
from headrace.datasets.file_names import METADATA_FILE
from headrace.datasets.manifest import Manifest, Shard, Split
from headrace.errors import SettingsError, counted, listed
from headrace.formats.document_text import is_document
from headrace.formats.documents import is_bundle, members_of
from headrace.parallel import map_in_threads
from headrace.registry import Cause, HashRange, Quarantined, Records, Registry
from headrace.storage import File
from tasks.evaluation.scores import file_checksum
from tasks.reports.description import Description
from tasks.reports.history import quarantine_table
from tasks.retraining.night import Night, selection_of
from tasks.runners.stage import stage

_LOGGED_SHARDS = 20
_NIGHTS_LOOKED_BACK = 100


def source_path(shard: Shard) -> str:
    """Of the delivered file, also for a curated copy of it."""
    return shard.origin or shard.file.path


def content_of(file: File, cache: Cache) -> tuple[int, str]:
    """Its size and checksum, by which the quarantine knows a shard."""
    return file.size, file_checksum(file, cache) if file.size else ""


def entry_for(config: RunConfig, file: File, cause: Cause, reason: str) -> Quarantined:
    size, checksum = content_of(file, Cache(config.cache_dir))
    if is_bundle(file.path):
        first, *_, last = members_of(file.path) * 2
        reason += f". That is of the new documents from {first.path} to {last.path}"
    run_name = "" if cause == "by_hand" else config.output.run_name
    return Quarantined(path=file.path, size=size, checksum=checksum, cause=cause, reason=reason, run_name=run_name)


def add(night: Night, entries: Sequence[Quarantined]) -> None:
    """New data that is kept out leads to no promotion, so the night counts as stalled until it has one."""
    night.write(lambda records: records.with_quarantined(entries).with_stalled(night.name))


def with_warnings(description: Description, added: Sequence[Quarantined]) -> Description:
    warnings = [f"{each.path} goes into quarantine: {each.reason}." for each in added[:_LOGGED_SHARDS]]
    return description._replace(warnings=[*warnings, *description.warnings])


def note_copies(night: Night, paths: Collection[str]) -> None:
    """`paths` are those whose documents other shards have brought tonight."""

    def noted(records: Records) -> Records:
        entries = (each.replace(has_copies=each.path in paths) for each in records.quarantine)
        return records.replace(quarantine=tuple(entries))

    night.write(noted)


def _has_content(file: File, entry: Quarantined, cache: Cache) -> bool:
    return file.size == entry.size and content_of(file, cache) == entry.content  # the size costs no reading


def _has_only_grown(file: File, entry: Quarantined) -> bool:
    if not entry.hashes or file.size <= entry.size:
        return False
    return storage.checksum_of_start(file, entry.size) == entry.checksum


def _has_same_files(bundle: File) -> bool:
    files = [each.file for each in members_of(bundle.path)]
    return files == map_in_threads(storage.stat, [each.path for each in files], storage.threads_for(files[0].path))


def _in_step_with_files(records: Records, cache: Cache, delivered: Sequence[File] = ()) -> Records:
    """A shard whose content has changed is free, and a copy under another name is held too.
    Of one that was appended to, what it held before is unchanged, and stays out."""
    entries = []
    copies: dict[str, Quarantined] = {}
    by_size = collections.defaultdict(list)
    for other in delivered:
        by_size[other.size].append(other)
    files = map_in_threads(storage.stat, [each.path for each in records.quarantine])
    for entry, file in zip(records.quarantine, files, strict=True):
        if is_bundle(entry.path) and not (file and _has_same_files(file)):
            continue
        if not file or _has_content(file, entry, cache):
            entries.append(entry.replace(exists=bool(file)))
        elif _has_only_grown(file, entry):
            size, checksum = content_of(file, cache)
            entries.append(entry.replace(size=size, checksum=checksum, is_whole=False, exists=True))
        for other in by_size[entry.size]:
            if other.size and other.path != entry.path and _has_content(other, entry, cache):
                reason = f"it is a copy of {entry.path}, of which this was found: {entry.reason}"
                copies.setdefault(other.path, entry.replace(path=other.path, exists=True, reason=reason))
    return records.replace(quarantine=tuple(entries)).with_quarantined(copies.values())


def update(night: Night, delivered: Manifest) -> None:
    """Brings the quarantine in step with the files."""
    shards = delivered.train.shards if night.records.quarantine else []
    files = [file for shard in shards for file in shard.delivered_files]
    night.write(lambda records: _in_step_with_files(records, Cache(night.config.cache_dir), files))


def without_paths(manifest: Manifest, paths: Collection[str]) -> Manifest:
    """Held-out data that is taken from the training shards loses them too."""

    def without(split: Split) -> Split:
        sources = tuple(without_files(source, paths) for source in split.sources)
        split = split if sources == split.sources else split.with_sources(sources)
        return split.only(lambda shard: source_path(shard) not in paths)

    held = {name: split for name, split in manifest.splits() if name == "train" or split.is_held_out}
    return manifest.with_splits({name: without(split) for name, split in held.items()})


def without_quarantined(night: Night, delivered: Manifest) -> Manifest:
    held = [each for each in night.records.quarantine if each.is_whole]
    if night.is_resumed:  # it must find its data as it began with it
        held = [each for each in held if each.run_name != night.name]
    return without_paths(delivered, {each.path for each in held})


@stage("quarantine")
def list_quarantine(held: Mapping[str, Quarantined]) -> tuple[None, Description]:
    latest = list(held.values())[-_LOGGED_SHARDS:]
    warnings = [f"{each.path} is in quarantine: {each.explanation}." for each in latest]
    headline = f"{counted(len(held), 'shard')} kept out; `headrace quarantine --release PATH` frees one"
    counts = {"shards": len(held), "reasons": {path: each.explanation for path, each in held.items()}}
    return None, Description(headline, counts, tables=[quarantine_table(held)], warnings=warnings)


# The command `headrace quarantine`.


def held_now(config: RunConfig) -> dict[str, Quarantined]:
    """By path. It writes nothing."""
    return _in_step_with_files(Registry.of(config.output).read(), Cache(config.cache_dir)).quarantined


def _edited(records: Records) -> Records:
    return records.replace(quarantine_edits=records.quarantine_edits + 1)


def _shards_at(path: str) -> list[File]:
    if file := storage.stat(path):
        return [file]
    no_shards = (METADATA_FILE, "features.json", "README.md")
    files = storage.files_under(path)
    visible = (file for file in files if not file.name.startswith("."))
    found = [(x, x.name.startswith("_") or x.name in no_shards) for x in visible]
    has_documents = any(is_document(file.name) for file, is_beside in found if not is_beside)
    return [file for file, is_beside in found if not is_beside or (has_documents and is_document(file.name))]


def _hashes_by_content(registry: Registry, records: Records) -> dict[tuple[int, str], tuple[HashRange, ...]]:
    """What each shard brought to the latest nights, so that it also stays out of a dataset's next version."""
    folders = [registry.run_folder(each) for each in records.candidates[-_NIGHTS_LOOKED_BACK:]]
    selections = filter(None, map_in_threads(selection_of, folders))
    return {each.content: each.hashes for selection in selections for each in (*selection.to_blame, *selection.spared)}


def hold_by_hand(config: RunConfig, path: str) -> list[str]:
    """`path` is a shard, or a folder of them."""
    path = storage.absolute(path)
    files = _shards_at(path)
    if not files:
        raise SettingsError(f"{path} is neither a file nor a folder that holds any.")
    registry = Registry.of(config.output)
    records = registry.read()
    if not records.candidates:
        raise SettingsError(f"{registry.folder} has no model yet. Check model_name and base_output_directory.")
    brought = _hashes_by_content(registry, records)
    entries = [entry_for(config, each, "by_hand", "it was put here by hand") for each in files]
    entries = [each.replace(hashes=brought.get(each.content, ())) for each in entries]
    registry.change(lambda records: _edited(records.with_quarantined(entries)))
    return [each.path for each in entries]


def _paths_of(held: Quarantined) -> list[str]:
    members = members_of(held.path) if is_bundle(held.path) and storage.stat(held.path) else []
    return [held.path, *(each.path for each in members)]


def release(config: RunConfig, path: str) -> list[str]:
    """`path` is a shard, a folder of them, or a shard's name if only one has it. Its copies are freed with it."""
    registry = Registry.of(config.output)
    held = registry.read().quarantine
    whole = storage.absolute(path)
    chosen = [each for each in held if any(f"{path}/".startswith(f"{whole}/") for path in _paths_of(each))]
    if not chosen:
        chosen = [each for each in held if each.path.endswith(f"/{path.strip()}")]
        if len(chosen) > 1:
            raise SettingsError(f"{path} may mean {listed([each.path for each in chosen], 5)}. Give the whole path.")
    if not chosen:
        raise SettingsError(
            f"{whole} is not in the quarantine of the model {registry.model_name}, "
            f"which holds: {listed([each.path for each in held if each.is_listed], 5)}."
        )
    contents = {each.content for each in chosen}

    def released(records: Records) -> Records:
        records = records.without_quarantined(lambda each: each.content in contents)
        return _edited(records.replace(released=tuple(sorted({*records.released, *contents}))))

    registry.change(released)
    return [each.path for each in held if each.content in contents]
