"""Follows a guide as its reader would: saves its YAML files, and runs its shell and Python blocks in turn."""

import os
import pathlib
import random
import re
import shutil
import subprocess

from tests.support import chat, corpus, families, pages

GUIDES = pathlib.Path(__file__).parents[2] / "docs/guides"
_BLOCK = re.compile(r"(<!-- The tests do not run this. -->\n)?```(sh|yaml|python)\n(.*?)```", re.DOTALL)
# The crawl here has 200 pages, and ten of them are too few to prove a night's model.
LARGER_GATE = {"holdout_fraction: 0.05": "holdout_fraction: 0.25"}


def _page(rng, common, rare):
    """English enough for the filters, and varied enough for a tokenizer of 4,096 tokens."""
    sentences = (
        [
            *rng.choices(common, k=6),
            *rng.choices(rare, k=2),
            *pages.words(rng, 2),
            "".join(rng.choices("aeinorstld", k=6)),
        ]
        for _ in range(30)
    )
    return "\n".join(f"{' '.join(words).capitalize()}." for words in sentences)


def write_inputs(folder):
    """What the guides say that the reader has. Folders with small random models stand for the hub's."""
    english = [word for text in corpus.documents(3000) for word in text.split() if word.isalpha() and word.islower()]
    distinct = sorted({*english})
    prose = [_page(random.Random(seed), english, distinct) for seed in range(260)]
    junk = [*prose[:10], *["Home | Log in | Cart"] * 10]
    for name, texts in {"crawl/1": prose[:100], "crawl/2": prose[100:200] + junk, "delivery/3": prose[200:]}.items():
        corpus.write_shard(folder / f"{name}.jsonl.zst", texts, "jsonl")
    corpus.write_shard(folder / "domain/all.jsonl", corpus.documents(300), "jsonl")
    corpus.write_shard(folder / "web.jsonl", corpus.documents(10, 1), "jsonl")
    (folder / "texts").mkdir()
    (folder / "texts/notes.txt").write_text("\n\n".join([*corpus.documents(2000), *prose]))
    chat.write_lines(folder / "chats.jsonl", [{"messages": chat.turns(text[:40], "Yes.")} for text in prose[:80]])
    chat.write_lines(folder / "orders.jsonl", [{"question": text[-40:], "answer": "Yes."} for text in prose[:8]])
    for name, file in {"tasks": "orders.jsonl", "chats": "chats.jsonl"}.items():
        (folder / name).mkdir()
        shutil.copy(folder / file, folder / name)
    for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        families.write_without_torch(
            "qwen3", chat.write_tokenizer(folder / "HuggingFaceTB" / name, chat.stock("brackets"))
        )


def follow(guide, folder, scripts, shortened=True, changes=None):
    """Returns what each block printed. `scripts` is the `bin` folder of an environment."""
    environment, printed = os.environ | {"PATH": f"{scripts}:{os.environ['PATH']}"}, []
    page = (GUIDES / f"{guide}.md").read_text()
    for old, new in (changes or {}).items():
        assert old in page
        page = page.replace(old, new)
    for is_left_out, language, text in _BLOCK.findall(page):
        if language == "yaml":
            (folder / text.partition("\n")[0].removeprefix("# ")).write_text(text)
        elif not is_left_out:
            text = re.sub(r"\bsteps=\d\d+", "steps=12", text) if shortened else text
            command = ["bash", "-euo", "pipefail", "-c", text] if language == "sh" else [scripts / "python", "-c", text]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(command, cwd=folder, env=environment, **streams)
            assert done.returncode == 0, f"{text}\n{done.stdout[-3000:]}"
            printed.append(done.stdout)
    return printed
