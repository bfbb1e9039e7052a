"""The checksum of each file of a checkpoint, kept in the checkpoint."""

from headrace import storage
from headrace.meter import Meter
from headrace.parallel import map_in_threads
from headrace.schema import DamagedFileError

_LIST = "checksums.txt"


def _files(checkpoint: str) -> dict[str, storage.File]:
    """Those of its items. Orbax changes its own files at the top while it commits."""
    items = (f"{checkpoint}/{name}" for name in storage.list_folder(checkpoint).folders)
    return {file.path.removeprefix(f"{checkpoint}/"): file for item in items for file in storage.files_under(item)}


def write_checksums(checkpoint: str) -> None:
    files = _files(checkpoint)
    lines = zip(map_in_threads(storage.checksum, [*files.values()]), files, strict=True)
    storage.write(f"{checkpoint}/{_LIST}", "".join(f"{checksum} {name}\n" for checksum, name in lines).encode())


def damage_in(checkpoint: str) -> str | None:
    """What is wrong with it. The first release wrote no checksums, so its checkpoints pass."""
    if not (lines := storage.read_from(f"{checkpoint}/{_LIST}", 0).decode(errors="replace").splitlines()):
        return None
    files = _files(checkpoint)
    meter = Meter("checking the checkpoint", sum(file.size for file in files.values()))
    checksum_of = meter.counting(storage.checksum, lambda file: file.size)

    def fault(line: str) -> str | None:
        checksum, _, name = line.partition(" ")
        if name not in files:
            return f"{name} is missing"
        return None if checksum_of(files[name]) == checksum else f"{name} does not match its checksum"

    found = next(filter(None, map_in_threads(fault, lines)), None)
    meter.finish()  # a file that is not in the list is not read
    return found and f"The checkpoint {checkpoint} is damaged: {found}."


def require_intact(checkpoint: str) -> None:
    if damage := damage_in(checkpoint):
        raise DamagedFileError(f"{damage} Use an earlier one, or run its training again, which resumes before it.")
