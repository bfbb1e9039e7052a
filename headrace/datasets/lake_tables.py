"""Parquet files that belong to a Delta, Iceberg or Hudi table, whose folder also keeps the rows that were deleted."""

import contextlib
import fnmatch
import functools
import importlib.util
import json
import os
import re
import tempfile
import urllib.parse
from collections.abc import Callable

from headrace import storage
from headrace.errors import DataError, HeadraceError, SettingsError, TransientError, how_to_install, listed
from headrace.formats import format_by_name
from headrace.parallel import map_in_threads
from headrace.storage import File, Listing
from headrace.storage.patterns import expand

DELTA_LOG = "_delta_log"
_EXPORT = "export its rows as plain Parquet files to another folder"


def _listing(folder: str) -> Listing:
    try:
        return storage.list_folder(folder)
    except TransientError:
        raise
    except HeadraceError:  # an account may be allowed only the data's own part of a bucket
        return Listing([], [])


def _is_iceberg_table(folder: str) -> bool:
    with contextlib.suppress(PermissionError):  # so common a name may be anyone's folder
        return any(".metadata.json" in file.name for file in _listing(f"{folder}/metadata").files)
    return False


def _is_delta_table(folder: str) -> bool:
    """Refuses a table of another kind."""
    if any(_listing(f"{folder}/{DELTA_LOG}")):
        return True
    if any(_listing(f"{folder}/.hoodie")):
        kind = "a Hudi"
    elif _is_iceberg_table(folder):
        kind = "an Iceberg"
    else:
        return False
    raise SettingsError(
        f"{folder} is {kind} table, and Headrace cannot tell which of its rows have been deleted. Please {_EXPORT}."
    )


def _place_in_table(folder: str, is_table: Callable[[str], bool]) -> tuple[str, str] | None:
    """The Delta table that holds this folder, and the way from there to the folder."""
    for path in [folder, os.path.realpath(folder)] if storage.is_local(folder) else [folder]:
        if table := next(filter(is_table, [path, *storage.parents(path)]), None):
            return table, path.removeprefix(table)
    return None


def _copy_log(table: str, to: str) -> None:
    """From its last checkpoint on. `deltalake` reads the copy, so a bucket needs no second client and credentials."""
    pointer = storage.read_from(f"{table}/{DELTA_LOG}/_last_checkpoint", 0)
    first = json.loads(pointer)["version"] if pointer else 0

    def copy(file: File) -> None:
        version = re.match(r"\d{20}", file.name)
        if not file.name.startswith(".") and (not version or int(version[0]) >= first or "/_sidecars/" in file.path):
            storage.write(to + file.path.removeprefix(table), storage.read(file.path))

    map_in_threads(copy, [*storage.files_under(f"{table}/{DELTA_LOG}")])


def _live_files(table: str) -> set[str]:
    """The paths that make the table now, from its folder on."""
    if not importlib.util.find_spec("deltalake"):
        raise SettingsError(
            f"{table} is a Delta table, and only its log tells which rows were deleted. {how_to_install('delta')}"
        )
    import deltalake
    import pyarrow as pa

    with tempfile.TemporaryDirectory() as scratch:
        try:
            _copy_log(table, scratch)
            delta = deltalake.DeltaTable(scratch)
            files = pa.table(delta.get_add_actions())
        except (deltalake.exceptions.DeltaError, ValueError, KeyError) as error:
            # The library's own words may quote the log, whose statistics hold the rows' values.
            raise DataError(
                f"The log of the Delta table {table} is damaged, or needs a newer deltalake ({type(error).__name__}). "
                f"Restore it, or {_EXPORT}."
            ) from None
        if delta.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise SettingsError(f"The Delta table {table} stores its columns under other names. Please {_EXPORT}.")
        may_hide_rows = "deletionVectors" in (delta.protocol().reader_features or ())
    if may_hide_rows and (
        "deletion_vector" not in files.column_names or files["deletion_vector"].null_count < len(files)
    ):
        raise SettingsError(
            f"The files of the Delta table {table} hold rows that deletion vectors mark as deleted. "
            f"Run REORG TABLE ... APPLY (PURGE) on it, or {_EXPORT}."
        )
    paths = files["path"].to_pylist()
    if any(re.match(r"/|\w+:/", path) for path in paths):
        raise SettingsError(f"The Delta table {table} has files in other folders, as a clone does. Please {_EXPORT}.")
    return {f"/{urllib.parse.unquote(path)}" for path in paths}


def expand_live(pattern: str, within: str = "") -> Listing:
    """`expand`, without what a Delta table has removed or has not yet committed."""
    listing = expand(pattern, within)
    place_of = functools.cache(functools.partial(_place_in_table, is_table=functools.cache(_is_delta_table)))
    folders = sorted({os.path.dirname(file.path) for file in listing.files if format_by_name(file.name) == "parquet"})
    places = map_in_threads(place_of, folders, storage.threads_for(pattern))
    live = {table: _live_files(table) for table in {place[0] for place in places if place}}
    if not live:
        return listing
    # Listed again, since the log may name files that were written meanwhile.
    listing = expand(pattern, within)
    files = []
    for file in listing.files:
        table, inside = place_of(os.path.dirname(file.path)) or ("", "")
        if table not in live or f"{inside}/{file.name}" in live[table]:
            files.append(file)
    for table, paths in live.items():
        unlisted = paths - {file.path.removeprefix(table) for file in files}
        wanted = fnmatch.filter(sorted(table + path for path in unlisted), pattern.replace("**/", "*"))
        if missing := [path for path in wanted if not storage.stat(path)]:
            raise DataError(f"Shards are missing from the Delta table {table}: {listed(missing, 5)}. Restore them.")
    if not files:
        raise SettingsError(
            f"{pattern} matches only files that are no longer part of the Delta table {min(live)}. "
            "Give the table's folder, or a pattern in quotes."
        )
    return Listing(files, [folder for folder in listing.folders if not folder.endswith(f"/{DELTA_LOG}")])
