"""Runs in datatrove's own environment: its verdicts on a file of JSON lines, or its time for FineWeb's recipe."""

import copy
import json
import pathlib
import sys
import tempfile
import time

from datatrove.data import Document
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import (
    C4QualityFilter,
    FineWebQualityFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
)

FILTERS = {
    "gopher_repetition": GopherRepetitionFilter(),
    "gopher_quality": GopherQualityFilter(),
    "c4": C4QualityFilter(filter_no_terminal_punct=False),
    "fineweb": FineWebQualityFilter(),
}


def _reason(name: str, document: Document) -> str | None:
    verdict = FILTERS[name].filter(document)
    return None if verdict is True else f"{name}.{verdict[1]}"


def verdicts(documents: list[Document]) -> dict[str, list[str | None]]:
    """Each filter's reasons when it is alone, those of the four in turn, and the texts that they leave."""
    found = {name: [_reason(name, copy.copy(each)) for each in documents] for name in FILTERS}
    found["in turn"] = [next(filter(None, (_reason(name, each) for name in FILTERS)), None) for each in documents]
    return found | {"texts": [each.text for each in documents]}


def _curate(documents: list[Document], folder: str) -> int:
    stream = iter(documents)
    for each in FILTERS.values():
        stream = each.run(stream)
    passed, config = list(stream), minhash.MinhashConfig()
    minhash.MinhashDedupSignature(f"{folder}/signatures", config).run(iter(passed))
    for band in range(config.num_buckets):
        step = minhash.MinhashDedupBuckets(f"{folder}/signatures", f"{folder}/buckets", config=config)
        step.run(None, band, config.num_buckets)
    minhash.MinhashDedupCluster(f"{folder}/buckets", f"{folder}/removed", config).run()
    return sum(1 for _ in minhash.MinhashDedupFilter(f"{folder}/removed").run(iter(passed)))


def timed(documents: list[Document]) -> dict[str, float]:
    """Its imports and spaCy's start are left out, and it reads and writes no shards."""
    size = sum(len(each.text.encode()) for each in documents)
    with tempfile.TemporaryDirectory() as folder:
        _curate(copy.deepcopy(documents[:20]), f"{folder}/warm")
        started = time.process_time()
        kept = _curate(documents, folder)
    return {"cpu": time.process_time() - started, "bytes": size, "kept": kept}


if __name__ == "__main__":
    lines = pathlib.Path(sys.argv[2]).read_bytes().splitlines()
    given = [Document(json.loads(line)["text"], str(at)) for at, line in enumerate(lines)]
    print(json.dumps({"verdicts": verdicts, "timed": timed}[sys.argv[1]](given)))
