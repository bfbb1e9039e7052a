import pathlib
import re

from configs.reference import settings_page

DOCS = pathlib.Path(__file__).parents[1] / "docs"


def test_the_settings_page_is_current():
    assert (DOCS / "settings.md").read_text() == settings_page()


def test_the_pipeline_page_s_example_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (DOCS / "pipeline.md").read_text(), re.DOTALL)[1], names)
    assert names["batch"]["inputs"].shape == (48, 2048)
