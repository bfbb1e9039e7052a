import html

from markdown_it import MarkdownIt

from tasks.reports.description import Description, Table
from tasks.reports.rendering import text_table, to_markdown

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
    page = MarkdownIt("gfm-like", {"linkify": False}).render(to_markdown(description, {"fill": 0.123456}))
    text = html.escape(MARKUP)
    assert all(
        cell in page for cell in (f"<th>{text}</th>", f"<td>{text}</td>", "<td>two lines</td>", "<td>0.1235</td>")
    )
