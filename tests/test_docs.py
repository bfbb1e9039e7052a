import pathlib
import re
import subprocess
import sys

import pytest

from configs.reference import with_current_tables
from tests.releases.reference import reference

DOCS = pathlib.Path(__file__).parents[1] / "docs"


def test_the_settings_page_is_current():
    page = (DOCS / "settings.md").read_text()
    assert page == with_current_tables(page)


def test_the_python_reference_is_current():
    assert (DOCS / "python.md").read_text() == reference()


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in (DOCS.parent / "README.md", *DOCS.rglob("*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_only_the_changelog_speaks_of_releases_and_no_page_keeps_score():
    for page in {DOCS.parent / "README.md", *DOCS.rglob("*.md")} - {DOCS / "upgrading.md"}:
        assert not re.findall(r"\b0\.[1-3]\.0\b|first release|\| Target|\*\*missed", page.read_text()), page.name


@pytest.mark.drill
def test_the_pipeline_page_s_example_runs_and_exits_without_a_word():
    example = re.search(r"```python\n(.*?)```", (DOCS / "pipeline.md").read_text(), re.DOTALL)[1]
    done = subprocess.run(
        [sys.executable, "-c", f"{example}print(batch['inputs'].shape)"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "(48, 2048)\n", "")
