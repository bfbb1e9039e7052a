"""`datatrove.json` keeps what datatrove 0.10.1 says. `make test-slow` asks it again."""

import json
import os
import pathlib
import subprocess
import zlib

import pytest

import headrace
from headrace.curation.options import QUALITY_FILTERS
from tests.support import corpus, pages

RECORDED = pathlib.Path(__file__).with_name("datatrove.json")
RUNNER = pathlib.Path(__file__).parents[3] / "benchmarks/datatrove_runner.py"
THEIR_NAMES = {
    "dup_para_frac": "repeated_paragraphs", "dup_para_char_frac": "repeated_paragraph_text",
    "dup_line_frac": "repeated_lines", "dup_line_char_frac": "repeated_line_text",
    "gopher_short_doc": "too_few_words", "gopher_below_avg_threshold": "short_words",
    "gopher_above_avg_threshold": "long_words", "gopher_too_many_hashes": "hash_signs",
    "gopher_too_many_ellipsis": "ellipses", "gopher_too_many_bullets": "bullet_lines",
    "gopher_too_many_end_ellipsis": "ellipsis_lines", "gopher_below_alpha_threshold": "few_letters",
    "gopher_enough_stop_words": "few_stop_words", "line_punct_ratio": "unpunctuated_lines",
    "short_line_ratio": "short_lines", "char_dup_ratio": "repeated_line_text", "list_ratio": "many_newlines",
    **{f"duplicated_{n}_n_grams": f"repeated_{n}_grams" for n in range(5, 11)},
}  # fmt: skip


@pytest.fixture(params=["generated", "c4"])
def sample(request):
    if request.param == "generated":
        return request.param, [*pages.spoiled(600)]
    files = request.getfixturevalue("real_data") / "tfds/c4/en/3.0.1/*train.tfrecord*"
    return request.param, [each["text"][0].decode() for each in headrace.read_examples(files)]


def ask_datatrove(texts, folder):
    """For each filter the records that each rule removes, and a checksum of each text that the four change."""
    command = [
        os.environ["DATATROVE_PYTHON"],
        "-P",
        RUNNER,
        "verdicts",
        corpus.write_shard(folder / "a", texts, "jsonl"),
    ]
    said = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    left = said.pop("texts")
    found = {
        name: {rule: [at for at, its in enumerate(all) if its == rule] for rule in sorted({*all} - {None})}
        for name, all in said.items()
    }
    changed = [at for at, text in enumerate(texts) if text != left[at] and not said["in turn"][at]]
    return found | {"changed": {str(at): zlib.crc32(left[at].encode()) for at in changed}}


@pytest.mark.parametrize("name", [*QUALITY_FILTERS, "in turn"])
def test_the_same_rule_removes_the_same_documents(sample, name, tmp_path):
    recorded, texts, theirs = json.loads(RECORDED.read_text())[sample[0]], sample[1], {}
    for rule, records in recorded[name].items():
        of_filter, _, own = rule.partition(".")
        theirs |= dict.fromkeys(records, f"{of_filter}.{THEIR_NAMES.get(own, own)}")
    report = pages.curated(tmp_path, {"a": texts}, quality_filters=QUALITY_FILTERS if name == "in turn" else name)
    ours = pages.reasons(report)
    assert theirs and sum(ours.get(at) == theirs.get(at) for at in range(len(texts))) >= 0.99 * len(texts)
    if name == "in turn":
        left = zip((at for at in range(len(texts)) if at not in ours), pages.kept(report), strict=True)
        changed = {str(at): zlib.crc32(text.encode()) for at, text in left if text != texts[at] and at not in theirs}
        assert changed == {at: value for at, value in recorded["changed"].items() if int(at) not in ours}


@pytest.mark.slow
@pytest.mark.skipif("DATATROVE_PYTHON" not in os.environ, reason="`make test-slow` installs datatrove")
def test_datatrove_still_says_what_is_recorded(sample, tmp_path):
    assert ask_datatrove(sample[1], tmp_path) == json.loads(RECORDED.read_text())[sample[0]]
