import pathlib
import re
import subprocess
import sys

from configs.reference import with_current_tables

DOCS = pathlib.Path(__file__).parents[1] / "docs"


def test_the_settings_page_is_current():
    page = (DOCS / "settings.md").read_text()
    assert page == with_current_tables(page)


def test_the_pipeline_page_s_example_runs_and_exits_without_a_word():
    example = re.search(r"```python\n(.*?)```", (DOCS / "pipeline.md").read_text(), re.DOTALL)[1]
    done = subprocess.run(
        [sys.executable, "-c", f"{example}print(batch['inputs'].shape)"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "(48, 2048)\n", "")
