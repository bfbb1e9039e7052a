import html
import json

from markdown_it import MarkdownIt

from headrace import storage
from headrace.run_folder import stream_lines
from tasks.reports.charts import Curve
from tasks.reports.description import Description, Table, text_table, to_markdown

MARKUP = "[bold]a[/] :smile: <b>|**x**_y_ [z](http://a)"


def test_a_text_table_aligns_wide_characters_and_neither_wraps_nor_obeys_markup(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    table = Table(
        ("Run", "Steps"), [("日本語", 1200), ("a", None), (None, None), ("b", "c\td\u2028e"), ("abcdef", MARKUP * 20)]
    )
    assert text_table(table) == [
        "Run     Steps",
        "日本語  1,200",
        "a",
        "",
        "b       c       d\u2028e",
        f"abcdef  {MARKUP * 20}",
    ]


def test_a_markdown_table_shows_its_cells_as_they_are():
    description = Description("", {}, tables=[Table(("", MARKUP), [(MARKUP, "two\nlines")])])
    page = MarkdownIt("gfm-like", {"linkify": False}).render(
        to_markdown(description._replace(counts={"fill": 0.123456}))
    )
    text = html.escape(MARKUP)
    assert all(
        cell in page for cell in (f"<th>{text}</th>", f"<td>{text}</td>", "<td>two lines</td>", "<td>0.1235</td>")
    )


def test_a_curve_of_any_length_keeps_few_points_and_their_means():
    curve = Curve()
    for step in range(100_003):
        curve.add(step, float(step))
    curve.add(100_003, None)
    assert len(curve.points) <= 400 and curve.points[0] == (255, 127.5) and curve.points[-1][0] == 100_002


def test_metrics_are_streamed_across_reads_without_an_unfinished_last_line(tmp_path, emulator):
    lines = [{"step": step, "note": "x" * 1000} for step in range(2500)]
    for path in (f"{tmp_path}/metrics.jsonl", f"{emulator.root}/metrics.jsonl"):
        storage.write(path, "".join(f"{json.dumps(line)}\n" for line in lines).encode() + b'{"step"')
        assert [*stream_lines(path)] == lines


def test_a_table_whose_paths_would_overprint_their_neighbours_becomes_a_list():
    path = "/data/" + "a_long_folder/" * 5 + "part-00002.jsonl"
    damage = Table(("Kind", "File", "Offset", "Message"), [("checksum", path, None, MARKUP)])
    page = MarkdownIt("gfm-like", {"linkify": False}).render(to_markdown(Description("", {}, tables=[damage])))
    assert "<table" not in page and f"<strong>File</strong> {path}" in page and html.escape(MARKUP) in page
