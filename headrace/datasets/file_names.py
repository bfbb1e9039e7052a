"""What the names of files say: their split and format, which are no shards, and which of a numbered set are absent."""

import re
from collections.abc import Iterable

from headrace import storage
from headrace.errors import DataError, SettingsError, listed
from headrace.formats import format_by_name, format_by_signature
from headrace.formats.interface import FileFormat
from headrace.limits import MAX_SHARDS
from headrace.storage import File

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_WORDS = {
    VALIDATION: r"validation|valid|val|dev|held[-_ ]?out|hold[-_ ]?out",
    TEST: r"tests?|testing|devtest|evals?|evaluations?",
    TRAIN: r"train|training",
}
_PATTERNS = {
    split: re.compile(rf"(?<![a-z])({words})([-_ ]?(set|data|split))?(?![a-z])") for split, words in _WORDS.items()
}
# As TFDS and the hub name shards: `c4-train.tfrecord-00000-of-01024`, `train_sft-00000-of-00003.parquet`.
_SHARD = re.compile(r"([^-]+-)?(?P<split>[\w-]+?)(\.\w+)?-\d+-of-\d+")
_SPLIT_KEYS = ("split", "subset", "set", "fold", "partition")  # in `key=value`

METADATA_FILE = "dataset_info.json"
METADATA = re.compile(
    r"(dataset_(infos?|dict)|features|metadata|.*_index)\.json|.*\.labels\.txt|(LICENSE|README)(\.\w+)?"
)
# What uploads, Hadoop and editors leave beside the shards.
LEFTOVER = re.compile(
    r"[.].*|_(SUCCESS|started_.*|committed_.*|metadata|common_metadata)|Thumbs\.db|desktop\.ini"
    r"|.*(\.(tmp|temp|crc|gstmp|part|partial|tempstate\d*|crdownload|lock|bak|md5|sha256)|~|\.incomplete\w*|_\$folder\$)"
)
_NUMBERED = re.compile(r"(?P<before>.*?)(?P<index>\d+)(?P<after>-of-(?P<count>\d+)(?!.*-of-\d)[^/]*)")


def usual_split(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return next((split for split, pattern in _PATTERNS.items() if pattern.search(words)), None)


def is_split_name(name: str) -> bool:
    return any(pattern.fullmatch(name.lower()) for pattern in _PATTERNS.values())


def stated_split(path: str) -> str | None:
    """The split as it is spelled in a numbered shard's name."""
    match = _SHARD.match(path.rpartition("/")[2])
    return match["split"] if match else None


def folder_split(name: str) -> str | None:
    key, is_partition, value = name.partition("=")
    if not is_partition:
        return usual_split(name)
    return usual_split(value) if key.lower() in _SPLIT_KEYS else None


def split_of(path: str) -> str | None:
    """Train, validation or test. `path` starts inside the dataset's folder."""
    *folders, name = path.split("/")
    stem = name.partition(".")[0]
    if is_split_name(stem) and usual_split(stem) != TRAIN:
        return usual_split(stem)  # even in a folder like `training_data`
    found = [usual_split(stated_split(name) or ""), *map(folder_split, reversed(folders)), usual_split(name)]
    return next(filter(None, found), None)


def names_a_split_outright(path: str) -> bool:
    """True of `valid.jsonl` and `test/0.parquet`, but not of `software-testing.jsonl`."""
    *folders, name = path.split("/")
    parts = [stated_split(name) or name.partition(".")[0], *(folder.rpartition("=")[2] for folder in folders)]
    return any(map(is_split_name, parts))


def _looks_held_out(path: str) -> bool:
    *folders, name = path.split("/")
    # Of `test_corpus-train.tfrecord-00000-of-00001`, the start only names the dataset.
    stated = stated_split(name) or ""
    own = stated if usual_split(stated) else name
    return any(usual_split(part) in (VALIDATION, TEST) for part in (*folders, own))


def held_out_note(where: str, paths: Iterable[str]) -> list[str]:
    """`paths` are trained on, and start where the user's own naming ends."""
    if not (names := [*filter(_looks_held_out, paths)]):
        return []
    return [f"Training on {where} includes files that are named like held-out data: {listed(names)}."]


def is_side_file(name: str) -> bool:
    return bool(METADATA.fullmatch(name) or LEFTOVER.fullmatch(name))


def natural_order(path: str) -> list[str | int]:
    """Sorts `part-2` before `part-10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", path))]


def require_plausible(count: int, where: str) -> None:
    if count > MAX_SHARDS:
        raise DataError(f"{where} claims {count:,} shards, over the limit of {MAX_SHARDS:,}.")


def absent_siblings(paths: Iterable[str]) -> list[str]:
    """The members of each `-00003-of-00008` set that are not among `paths`."""
    sets: dict[tuple[str, str, int], dict[int, re.Match[str]]] = {}
    for path in paths:
        folder, _, name = path.rpartition("/")
        if match := _NUMBERED.fullmatch(name):
            sets.setdefault((folder, match["before"], int(match["count"])), {})[int(match["index"])] = match
    absent: list[str] = []
    counts: dict[tuple[str, str], int] = {}
    for (folder, before, count), present in sets.items():
        require_plausible(count, f"{folder}/{before}*")
        if counts.setdefault((folder, before), count) != count:
            raise DataError(
                f"{folder} holds {before}* both as a set of {counts[folder, before]} shards and as one of {count}, "
                "so the data would be read twice. Remove one set, or give a pattern that matches only one."
            )
        first = 1 if count in present and 0 not in present else 0  # some writers count from 1
        example = next(iter(present.values()))
        width = min(len(match["index"]) for match in present.values())
        indexes = (index for index in range(first, first + count) if index not in present)
        absent += [f"{folder}/{before}{index:0{width}d}{example['after']}" for index in indexes]
    return absent


def ignored_note(folder: str, names: list[str]) -> list[str]:
    return [f"Ignored in {folder}, as they are no shards: {listed(sorted(names))}."] if names else []


def without_stray_json(files: list[File]) -> list[File]:
    """Beside shards of another format, a `.json` file holds statistics or settings."""
    others = [file for file in files if not file.name.lower().endswith(".json")]
    return others if any(format_by_name(file.name) not in (None, "jsonl") for file in others) else files


def of_one_format(where: str, files: list[File], wanted: FileFormat | None) -> tuple[list[File], FileFormat]:
    named = sorted({found for file in files if (found := format_by_name(file.name))})
    if len(named) > 1 and wanted not in named:
        raise SettingsError(f"{where} matches {' and '.join(named)} files. Choose with grain_file_type.")
    if wanted and len(named) > 1:
        return [file for file in files if format_by_name(file.name) in (wanted, None)], wanted
    signed = format_by_signature(storage.range_reader(files[0])(0, 16))
    found = signed or (named[0] if named else wanted) or "tfrecord"
    if wanted and wanted != found:
        raise SettingsError(f"grain_file_type={wanted}, but {files[0].path} is {found}.")
    return files, found
