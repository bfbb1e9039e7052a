import html
import pathlib
import re
from unittest import mock

from headrace import HeadraceError
from tests.support import stand_in
from tests.support.nights import error_pages, texts


def test_the_page_has_every_night_even_after_its_folder_is_gone(model):
    model.settings |= {"keep_runs": 1, "eval_sets": f"code={model.write('code.jsonl', texts('code', 40))}"}
    nights = [model.night(name) for name in "abc"]
    model.deliver("bad", [f"{text} HARM 5 code" for text in texts("bad")])
    rejected = model.night()
    junk = model.deliver("<img src=x>", error_pages())
    model.night(), model.night(), model.night()
    model.command("retrain", "tiny", max_data_age_hours=1e-9).refused(3)
    model.command("promote", "--rollback").ok()

    page = (path := pathlib.Path(model.registry.history)).read_text()
    rows = [
        [*map(html.unescape, re.findall(r"<td[^>]*>(.*?)</td>", row))]
        for row in page.partition("<h2>Nights")[2].split("<tr>")[2:]
    ]
    outcomes = ["failed", "skipped", "skipped", "rejected", "rolled back", "champion", "promoted"]
    assert [row[2] for row in rows] == outcomes and rows[1][-1].startswith("2 times in a row")
    assert rows[3][-1] == rejected["reason"] and rows[-1][1] == nights[0]["run_name"]
    assert rows[-1][3:-1] == [
        "1.9980",
        "1.9980",
        "20",
        "0",
        f"{nights[0]['stages']['train']['tokens']:,}",
        "1.0",
        "0.07",
    ]
    assert "Bits per byte on eval" in page and "Bits per byte on code" in page and "0.27 chip-hours" in page
    assert html.escape(junk) in page and "<img" not in page and "repeats itself" in page
    links = re.findall(r'href="([^"]+)"', page)
    assert len(links) == 4 and all((path.parent / each).exists() for each in links)


def test_failed_nights_count_in_the_cost_and_a_damaged_list_of_them_stops_nothing(model):
    model.night("a")
    with mock.patch.object(stand_in, "_train", side_effect=HeadraceError("It broke.")):
        for name in "bbc":
            model.deliver(name)
            model.command("retrain", "tiny").refused(1)
    model.night()
    registry = model.registry
    assert "0.33 chip-hours" in pathlib.Path(registry.history).read_text()
    pathlib.Path(registry.nights).write_text("{")
    model.command("promote", "--rollback").ok()
    assert "rolled back" in pathlib.Path(registry.history).read_text()


def test_runs_lists_only_the_model_that_the_settings_name(model):
    nights = {name: model.night(name, model_name=name)["run_name"] for name in ("news", "news-b")}
    skipped = model.night(model_name="news-b")["run_name"]

    def listed(**settings):
        return {run["run_name"]: run["standing"] for run in model.command("runs", **settings).ok()["runs"]}

    assert listed(model_name="news") == {nights["news"]: "champion"}
    assert listed(model_name="news-b") == {nights["news-b"]: "champion", skipped: None} and len(listed()) == 3


def test_the_page_keeps_the_scores_from_before_a_set_grew(model):
    model.night("a"), model.night("b")
    model.write("held-out.jsonl", texts("gate", 50))
    model.night("c")
    page = pathlib.Path(model.registry.history).read_text()
    assert all(score in page for score in ("1.9980 (on 40)", ">1.9960<", ">1.9940<"))
