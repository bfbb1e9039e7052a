import pathlib
import re

from configs.reference import with_current_tables

DOCS = pathlib.Path(__file__).parents[1] / "docs"


def test_the_settings_page_is_current():
    page = (DOCS / "settings.md").read_text()
    assert page == with_current_tables(page)


def test_the_pipeline_page_s_example_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (DOCS / "pipeline.md").read_text(), re.DOTALL)[1], names)
    assert names["batch"]["inputs"].shape == (48, 2048)
