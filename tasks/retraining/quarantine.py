"""Keeps a model's quarantine in step with the files, and its shards out of the data."""

from collections.abc import Collection, Sequence

from configs.run_config import RunConfig
from headrace import storage
from headrace.cache import Cache
from headrace.datasets.file_names import METADATA_FILE
from headrace.datasets.manifest import Manifest
from headrace.errors import SettingsError, counted, listed
from headrace.parallel import map_in_threads
from headrace.registry import Cause, HashRange, Quarantined, Records
from headrace.storage import File
from tasks.evaluation.scores import file_checksum
from tasks.reports.description import Description
from tasks.reports.history import quarantine_table
from tasks.retraining.plan import selection_of
from tasks.runners.stage import stage

# Stage: list what the model keeps out of training, with the reasons.


_LOGGED_SHARDS = 20


@stage("quarantine")
def list_quarantine(config: RunConfig) -> tuple[None, Description]:
    held = config.registry.read().quarantined
    warnings = [f"{path} is in quarantine: {each.reason}." for path, each in [*held.items()][-_LOGGED_SHARDS:]]
    headline = f"{counted(len(held), 'shard')} kept out; `headrace quarantine --release PATH` frees one"
    counts = {"shards": len(held), "reasons": {path: each.reason for path, each in held.items()}}
    return None, Description(headline, counts, tables=[quarantine_table(held)], warnings=warnings)


_NIGHTS_LOOKED_BACK = 100


def entry_for(config: RunConfig, file: File, cause: Cause, reason: str) -> Quarantined:
    checksum = file_checksum(file, Cache(config.cache_dir)) if file.size else ""
    run_name = "" if cause == "by_hand" else config.output.run_name
    return Quarantined(path=file.path, size=file.size, checksum=checksum, cause=cause, reason=reason, run_name=run_name)


def _has_content(config: RunConfig, file: File, entry: Quarantined) -> bool:
    return file.size == entry.size and (not file.size or file_checksum(file, Cache(config.cache_dir)) == entry.checksum)


def _has_only_grown(file: File, entry: Quarantined) -> bool:
    if not entry.hashes or file.size <= entry.size:
        return False
    return storage.checksum_of_start(file, entry.size) == entry.checksum


def as_it_is_now(config: RunConfig, records: Records, delivered: Sequence[File] = ()) -> Records:
    """A shard whose content has changed is free, and a copy under another name is held too.
    Of one that was appended to, what it held before is unchanged, and stays out."""
    entries, copies = [], dict[str, Quarantined]()
    files = map_in_threads(storage.stat, [each.path for each in records.quarantine])
    for entry, file in zip(records.quarantine, files, strict=True):
        if not file or _has_content(config, file, entry):
            entries.append(entry.replace(exists=bool(file)))
        elif _has_only_grown(file, entry):
            checksum = file_checksum(file, Cache(config.cache_dir))
            entries.append(entry.replace(size=file.size, checksum=checksum, is_whole=False, exists=True))
        for other in delivered:
            if other.size and other.path != entry.path and _has_content(config, other, entry):
                reason = f"it is a copy of {entry.path}, of which this was found: {entry.reason}"
                copies.setdefault(other.path, entry.replace(path=other.path, exists=True, reason=reason))
    return records.replace(quarantine=tuple(entries)).with_quarantined(copies.values())


def without_paths(manifest: Manifest, paths: Collection[str]) -> Manifest:
    """Held-out data that is taken from the training shards loses them too."""
    splits = {name: split for name, split in manifest.splits() if name == "train" or split.is_held_out}
    return manifest.with_splits(
        {
            name: split.only(lambda shard: (shard.origin or shard.file.path) not in paths)
            for name, split in splits.items()
        }
    )


def without_quarantined(config: RunConfig, delivered: Manifest, except_by: str = "") -> Manifest:
    """`except_by` is a run that goes on, and must find its data as it began with it."""
    records, files = config.registry.read(), [shard.file for shard in delivered.train.shards]
    if as_it_is_now(config, records, files) != records:
        records = config.registry.change(lambda records: as_it_is_now(config, records, files))
    held = (each for each in records.quarantine if each.is_whole)
    return without_paths(delivered, {each.path for each in held if not except_by or each.run_name != except_by})


def add(config: RunConfig, entries: Sequence[Quarantined]) -> None:
    """New data that is kept out leads to no promotion, so the night counts as stalled until it has one."""
    if entries:
        config.registry.change(lambda records: records.with_quarantined(entries).with_stalled(config.output.run_name))


def note_copies(config: RunConfig, paths: Collection[str]) -> None:
    """`paths` are those whose documents other shards have brought tonight."""

    def noted(records: Records) -> Records:
        return records.replace(
            quarantine=tuple(each.replace(has_copies=each.path in paths) for each in records.quarantine)
        )

    if noted(records := config.registry.read()) != records:
        config.registry.change(noted)


def _edited(records: Records) -> Records:
    return records.replace(quarantine_edits=records.quarantine_edits + 1)


def _may_be_shard(file: File) -> bool:
    return not file.name.startswith((".", "_")) and file.name not in (METADATA_FILE, "features.json", "README.md")


def _hashes_by_content(config: RunConfig) -> dict[tuple[int, str], tuple[HashRange, ...]]:
    """What each shard brought to the latest nights, so that it also stays out of a dataset's next version."""
    folders = [*map(config.registry.run_folder, config.registry.read().candidates[-_NIGHTS_LOOKED_BACK:])]
    selections = filter(None, map_in_threads(selection_of, folders))
    return {each.content: each.hashes for selection in selections for each in (*selection.to_blame, *selection.spared)}


def hold_by_hand(config: RunConfig, path: str) -> list[str]:
    """`path` is a shard, or a folder of them."""
    path = storage.absolute(path)
    if not (files := [file] if (file := storage.stat(path)) else [*filter(_may_be_shard, storage.files_under(path))]):
        raise SettingsError(f"{path} is neither a file nor a folder that holds any.")
    if not config.registry.read().candidates:
        raise SettingsError(f"{config.registry.folder} has no model yet. Check model_name and base_output_directory.")
    entries = [entry_for(config, each, "by_hand", "it was put here by hand") for each in files]
    brought = _hashes_by_content(config)
    entries = [each.replace(hashes=brought.get(each.content, ())) for each in entries]
    config.registry.change(lambda records: _edited(records.with_quarantined(entries)))
    return [each.path for each in entries]


def release(config: RunConfig, path: str) -> list[str]:
    """`path` is a shard, a folder of them, or a shard's name if only one has it. Its copies are freed with it."""
    held, whole = config.registry.read().quarantine, storage.absolute(path)
    chosen = [each for each in held if each.path == whole or each.path.startswith(f"{whole}/")]
    if not chosen and len(chosen := [each for each in held if each.path.endswith(f"/{path.strip()}")]) > 1:
        raise SettingsError(f"{path} may mean {listed([each.path for each in chosen], 5)}. Give the whole path.")
    if not chosen:
        raise SettingsError(
            f"{whole} is not in the quarantine of the model {config.output.model_name}, "
            f"which holds: {listed([each.path for each in held if each.is_listed], 5)}."
        )
    contents = {each.content for each in chosen}

    def released(records: Records) -> Records:
        records = records.without_quarantined(lambda each: each.content in contents)
        return _edited(records.replace(released=tuple(sorted({*records.released, *contents}))))

    config.registry.change(released)
    return [each.path for each in held if each.content in contents]
