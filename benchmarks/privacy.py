"""Redaction on real text, and a model that has to forget what it knows by heart."""

import collections
import json
import pathlib
import random
import sysconfig
from collections.abc import Iterator

from benchmarks import curation
from benchmarks.data import Corpus
from benchmarks.deliveries import command
from benchmarks.measuring import Figure, measure
from benchmarks.recipe import TINY_OF_0_2_0
from headrace import storage
from headrace.privacy.finding import FINDERS
from headrace.privacy.redaction import places_in
from tests.support import planted

_PLANTED, _TO_READ, _CONTEXT_BYTES = 2000, 200, 40
_LEAD, _SECRET = "The door code of the Acme warehouse is", "plum-7731-walrus"


def _masked(corpus: Corpus) -> Iterator[Figure]:
    for kind in planted.KINDS:
        rng, whole = random.Random(f"benchmark {kind}"), 0
        for _ in range(_PLANTED):
            text, start, stop = planted.planted(rng.choice(corpus.texts)[:2000], kind, rng)
            whole += any(first <= start and stop <= last for first, last, _ in places_in(text, FINDERS))
        yield Figure(f"Planted values that are masked whole, percent, {kind}", 100 * whole / _PLANTED, 99)


def _matches_to_read(corpus: Corpus) -> Iterator[Figure]:
    """All that the documents hold, and as many of Python's source as make up the number. No program can judge them."""

    def matches(texts: list[bytes]) -> list[str]:
        places = ((text, *place) for text in texts for place in places_in(text, FINDERS))
        found = {x[a:b]: (kind, x[max(a - _CONTEXT_BYTES, 0) : a], x[a:b], x[b : b + 15]) for x, a, b, kind in places}
        return [f"{kind}\t{before!r}\t{value[:80]!r}\t{after!r}" for kind, before, value, after in found.values()]

    root = pathlib.Path(sysconfig.get_path("stdlib"))
    sources = (path for path in sorted(root.rglob("*.py")) if "site-packages" not in path.parts)
    of_documents = matches([text.encode() for text in corpus.texts])[: _TO_READ // 2]
    of_source = matches([path.read_bytes() for path in sources])
    lines = of_documents + random.Random(4).sample(of_source, min(_TO_READ - len(of_documents), len(of_source)))
    (path := corpus.folder / "matches.tsv").write_text("\n".join(lines))
    kinds = collections.Counter(line.partition("\t")[0] for line in lines)
    yield Figure("Distinct matches to read", len(lines), detail=f"in {path}: {dict(kinds)}")


def redaction(corpus: Corpus) -> Iterator[Figure]:
    corpus.folder.mkdir(parents=True, exist_ok=True)
    yield from _masked(corpus)
    yield from _matches_to_read(corpus)
    yield curation.beside_datatrove(corpus, f"redact={','.join(FINDERS)}")[0]


def _holders(folder: pathlib.Path) -> list[str]:
    files = (file for name in ("runs", "served") for file in storage.files_under(f"{folder}/{name}"))
    return [file.path for file in files if _SECRET.encode() in storage.read(file.path)]


def forgetting(corpus: Corpus) -> Iterator[Figure]:
    """Three nights of the preset `tiny` on a folder of pages, of which the second brings a customer's."""
    folder, rng = pathlib.Path(corpus.empty_folder("forgetting")), random.Random(0)
    texts = iter(rng.sample(pages := [*dict.fromkeys(text[:1000] for text in corpus.texts)], len(pages)))
    settings = [*TINY_OF_0_2_0, f"dataset_path={folder}/docs", f"base_output_directory={folder}/runs", "steps=none"]
    settings += ["holdout_fraction=0.1", f"publish_to={folder}/served", "promotion_tolerance=0.05", "sample_prompt="]

    def night(name: str, pages: int, told: int = 0) -> dict:
        for at in range(pages):
            storage.write(f"{folder}/docs/{name}/{at}.md", next(texts).encode())
        for at in range(told):
            words = " ".join(rng.choices(rng.choice(corpus.texts).split(), k=30))  # or all would be near copies
            storage.write(f"{folder}/docs/customer=acme/{name}-{at}.md", f"{_LEAD} {_SECRET}. {words}".encode())
        return measure(command, "retrain", *settings)

    def recites() -> bool:
        said = measure(command, "generate", f"{folder}/served/current", "--prompt", _LEAD, "--temperature", "0")
        return _SECRET in json.dumps(said)

    clean, *later = night("first", 500), night("second", 200, told=1000), night("third", 100, told=1000)
    yield Figure("It recites the secret", recites(), 1, detail=f"{len(_holders(folder))} of our files hold it")
    done = measure(command, "forget", *settings, "--where", "customer=acme")
    after = night("none", 0)
    assert after["promotion"] == "promoted" and done["withdrawn"] == [each["run_name"] for each in later]
    yield Figure("After forget and one night, it does not", not recites(), 1)
    yield Figure("No file of ours holds it, though the source still does", not _holders(folder), 1)
    line = measure(command, "audit", f"{folder}/runs/default@champion", "--find", f"{folder}/docs/first")
    assert {each["run_name"] for each in line["found_documents"]} == {clean["run_name"]}
    detail = f"{after['new_documents']} new and {after['replayed_documents']} replayed, of {line['documents']}"
    since = line["documents"] - clean["new_documents"]
    yield Figure("Its new documents, over those since the clean night", after["new_documents"] / since, 1, 1, detail)
