import datetime
import html
import pathlib
import re

import pytest

from tasks.reports.description import duration, rounded
from tests.support.in_process import headrace_in_process


@pytest.fixture(scope="module")
def runs(micro, tmp_path_factory):
    """One that was resumed, one that continues it, and one that is scored on other data."""
    folder = tmp_path_factory.mktemp("reported")

    def train(name, **changes):
        return headrace_in_process(
            "train", "tiny", **micro | {"base_output_directory": folder}, run_name=name, **changes
        ).ok()

    train("<first>", steps=2)
    summaries = [train("<first>", steps=4), train("second", steps=4, load_parameters_path=folder / "<first>")]
    summaries.append(train("other", steps=4, eval_split="validation[:50%]", deduplicate="exact"))
    return folder, summaries


def facts(summary):
    page = pathlib.Path(summary["run_dir"], "report.html").read_text()
    assert "<first>" not in page
    return {
        html.unescape(label): html.unescape(text) for label, text in re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page)
    }, page


def test_the_top_says_what_was_trained_on_what_when_at_what_cost_and_how_good_it_is(runs, dataset):
    folder, (first, second, _) = runs
    top, page = facts(second)
    assert top["Model"] == f"{second['weights']:,} weights in 2 layers (llama), trained from {folder}/<first>"
    assert top["Data"].startswith(f"{second['stages']['train']['tokens']:,} tokens") and "corpus" in top["Data"]
    assert top["When"].startswith(f"{datetime.datetime.fromisoformat(second['started_at']):%Y-%m-%d %H:%M}")
    change = 1 - second["eval_bits_per_byte"] / first["eval_bits_per_byte"]
    assert f"{change:.1%} better than its starting model's {first['eval_bits_per_byte']:.3f}" in top["On held-out data"]
    assert re.findall("<h2>(.*?)</h2>", page)[:4] == ["Curation", "Health", "Evaluation", "Lineage"]
    assert "in 2 attempts" in facts(first)[0]["Cost"]


def test_the_listing_says_which_scores_compare(runs):
    listed = headrace_in_process("runs", base_output_directory=runs[0], as_json=False).stdout
    assert re.findall(r"^(\S+) .* (set \d) ", listed, re.MULTILINE) == [
        ("<first>", "set 1"),
        ("second", "set 1"),
        ("other", "set 2"),
    ]
    assert re.search(r"set 2 is .*validation\[:50%\]", listed)


def test_a_comparison_has_the_curves_together_but_only_on_the_same_data(runs, tmp_path):
    compare = ("runs", f"base_output_directory={runs[0]}", "--compare", "<first>", "second", "other")
    page = pathlib.Path(headrace_in_process(*compare, "--html", tmp_path / "all.html").ok()["html"]).read_text()
    assert [chart.count("<polyline") for chart in re.findall("<svg.*?</svg>", page)] == [3, 2, 1]
    assert "deduplicate" in page and "<first>" not in page
    headrace_in_process("runs", "--html", tmp_path / "none.html").refused(2, "--compare")


def test_times_and_sizes_are_rounded_as_people_say_them():
    assert [*map(duration, (4.2, 95, 3599, 7260, 400_000))] == ["4 s", "2 min", "1 h 0 min", "2 h 1 min", "4 days 15 h"]
    assert [*map(rounded, (52_000, 1_573_000, 999_999_999))] == ["52,000", "1.57 million", "1 billion"]
