"""Hashes of a model and of tasks by their content, so that a copy has its scores and a changed one has none."""

from collections.abc import Callable

from headrace import storage
from headrace.cache import Cache
from headrace.growth import fingerprint
from headrace.meter import Meter
from headrace.schema import Stored
from headrace.stores.checksums import require_intact
from tpu_jobs.exchange.sources import run_at
from tpu_jobs.exchange.weight_files import weight_files
from tpu_jobs.task_files import own_task_files, require_lm_eval


class _Checksum(Stored):
    value: str


def file_checksum(file: storage.File, cache: Cache) -> str:
    """Remembered, since a file on disk may be many gigabytes."""
    if storage.in_bucket(file.path):
        return storage.checksum(file)
    entry = cache.entry("checksums", 1, file, storage.change_time(file))
    if not (known := entry.load(_Checksum)):
        entry.save(known := _Checksum(value=storage.checksum(file)))
    return known.value


def _of_each(files: list[storage.File], checksum: Callable[[storage.File], str]) -> list[str]:
    meter = Meter("hashing the weights", sum(file.size for file in files))
    return [*map(meter.counting(checksum, lambda file: file.size), files)]


def model_content(location: str, cache: Cache) -> str:
    if run := run_at(location):
        require_intact(run.checkpoint)
        items = {*storage.list_folder(run.checkpoint).folders} - {"optimizer", "progress"}
        files = [file for item in sorted(items) for file in storage.files_under(f"{run.checkpoint}/{item}")]
        names = (file.path.removeprefix(run.checkpoint) for file in files)
        return fingerprint([*zip(names, _of_each(files, storage.checksum), strict=True)])
    files = [*filter(None, map(storage.stat, weight_files(location)))]
    return fingerprint(_of_each(files, lambda file: file_checksum(file, cache)))


def tasks_content(folder: str) -> str:
    return fingerprint(require_lm_eval(), [(file.name, storage.checksum(file)) for file in own_task_files(folder)])
