"""What the names of files say: which are no shards, and which of a numbered set are absent."""

import re
from collections.abc import Iterable

from headrace.errors import DataError, listed
from headrace.limits import MAX_SHARDS

METADATA_FILE = "dataset_info.json"
METADATA = re.compile(r"(dataset_info|features|metadata|.*_index)\.json|.*\.labels\.txt|LICENSE|README(\.\w+)?")
# What uploads, Hadoop and editors leave beside the shards.
LEFTOVER = re.compile(
    r"[.].*|_(SUCCESS|started_.*|committed_.*|metadata|common_metadata)|Thumbs\.db|desktop\.ini"
    r"|.*(\.(tmp|temp|crc|gstmp|part|partial|tempstate\d*|crdownload|lock|bak|md5|sha256)|~|\.incomplete\w*|_\$folder\$)"
)
_NUMBERED = re.compile(r"(?P<before>.*?)(?P<index>\d+)(?P<after>-of-(?P<count>\d+)(?!.*-of-\d)[^/]*)")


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
