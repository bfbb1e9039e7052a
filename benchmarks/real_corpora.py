"""Real corpora of different kinds, each large enough for a benchmark to stay within one epoch."""

import gzip
import json
import pathlib
import random
import re
import sysconfig

DICTIONARY = pathlib.Path("/usr/share/dictd/gcide.dict.dz")  # Debian's dict-gcide
FOLDOC = pathlib.Path("/usr/share/dictd/foldoc.dict.dz")  # Debian's dict-foldoc
_PAGE_CHARS = 1500
_MARKUP = re.compile(r"\[[^\]]*\]|\\[^\\]*\\|--[A-Z][\w. ]*|[{}]")
_NOT_THE_LIBRARY = {"site-packages", "test", "tests", "encodings", "pydoc_data"}


def dictionary_pages(count: int) -> list[str]:
    """The definitions, without pronunciations, etymologies and sources."""
    pages = [""]
    for paragraph in gzip.decompress(DICTIONARY.read_bytes()).decode(errors="replace").split("\n\n")[1000:]:
        if len(pages[-1]) > _PAGE_CHARS:
            pages.append("")
        pages[-1] += re.sub(r" (?=[,.;])", "", " ".join(_MARKUP.sub("", paragraph).split())) + "\n"
    return random.Random(0).sample([page.strip() for page in pages], count)


def foldoc_pages() -> list[str]:
    """The articles of the Free On-line Dictionary of Computing. No default was chosen on them."""
    pages = [""]
    for paragraph in gzip.decompress(FOLDOC.read_bytes()).decode().split("\n\n"):
        if len(pages[-1]) > _PAGE_CHARS:
            pages.append("")
        pages[-1] += " ".join(re.sub("[{}]", "", paragraph).split()) + "\n"
    return random.Random(0).sample(pages, len(pages))


def source_pages() -> list[str]:
    """The source code of Python's standard library, cut at empty lines."""
    root, pages = pathlib.Path(sysconfig.get_path("stdlib")), list[str]()
    for path in sorted(root.rglob("*.py")):
        if _NOT_THE_LIBRARY.isdisjoint(path.relative_to(root).parts):
            pages.append("")
            for block in path.read_text(errors="replace").split("\n\n"):
                if len(pages[-1]) > _PAGE_CHARS:
                    pages.append("")
                pages[-1] += f"{block}\n\n"
    pages = [page for page in pages if page.strip()]
    return random.Random(0).sample(pages, len(pages))


def write_splits(folder: str, train: list[str], validation: list[str]) -> None:
    pathlib.Path(folder).mkdir(parents=True)
    for name, texts in (("train", train), ("validation", validation)):
        pathlib.Path(folder, f"{name}.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
