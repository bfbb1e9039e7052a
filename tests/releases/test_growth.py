"""A later release, made by adding to a copy of the source, on what the earlier ones stored."""

import importlib.resources
import shutil
import sys

import pytest

from headrace.run_folder import read_lines
from tests.releases.story import ROOT, SETTINGS
from tests.support.commands import Started, headrace

pytestmark = pytest.mark.drill

# A file, a line in it, and what comes after that line.
ADDITIONS = [
    (
        "configs/groups.py",
        '"""AdamW\'s epsilon."""',
        "z_loss: Annotated[float, Role.OPTIMIZATION, Added(0.0)] = float(os.environ.get('Z_LOSS_DEFAULT', 0))",
    ),
    (
        "headrace/tokenizers/options.py",
        '"""Picks the sample."""',
        "lower: Annotated[bool, Role.TOKENIZER, Added(False)] = False",
    ),
    (
        "headrace/validation/options.py",
        'is never changed."""',
        "strict: Annotated[bool, Role.DATA, Added(False)] = False",
    ),
    ("headrace/datasets/manifest.py", "layout: Layout | None = None", "language: Annotated[str, Added('')] = ''"),
    (
        "tpu_jobs/model/architecture.py",
        "base_mlp_dim: int",
        "sliding_window: Annotated[int | None, Added(None)] = None",
    ),
    ("tpu_jobs/progress.py", "data_lanes: int", "remat: Annotated[str, Added('full')]"),
    ("headrace/registry.py", "lineage: Lineage", "quarantined: Annotated[tuple[str, ...], Added(())]"),
]
LAST_ARCHIVE = 1
IMPORTS = "import os\nfrom typing import Annotated\nfrom headrace.schema import Added\n"
STOPPED = f"{ROOT}/runs/stopped/settings.yaml"
IS_FINISHED = """if True:
    import sys
    from configs.loader import load_config
    from tasks.retraining.earlier_work import look_up_work
    from tasks.retraining.night import Night
    from tasks.stages.discover import discover_dataset
    from tasks.starting.defaults import with_defaults
    config = with_defaults(load_config(sys.argv[1:]), is_night=True)
    print("true" if look_up_work(Night(config), discover_dataset(config).fingerprint).finished else "false")
"""


def replace_in(path, old, new):
    assert (text := path.read_text()).count(old) == 1, f"{path} has changed"
    path.write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """The environment in which commands are that release's."""
    source = tmp_path_factory.mktemp("later")
    for package in ("headrace", "configs", "tpu_jobs", "tasks", "flows"):
        shutil.copytree(importlib.resources.files(package), source / package)
    for name, line, field in ADDITIONS:
        replace_in(source / name, line, f"{line}\n    {field}")
        (source / name).write_text(IMPORTS + (source / name).read_text())
    replace_in(source / "headrace/pipeline/spec.py", "LATEST_ORDER_VERSION = 2", "LATEST_ORDER_VERSION = 3")
    replace_in(
        source / "headrace/pipeline/window_source.py",
        "(self._spec.seed, source)",
        "(self._spec.seed, source * 2 + self._spec.order_version - 1)",
    )
    return {"PYTHONPATH": str(source)}


def test_added_fields_leave_finished_work_finished_and_cached_work_cached(later, release_in_bucket):
    assert headrace("config", "tiny", env=later).ok()["training"]["z_loss"] == 0
    assert headrace("retrain", "tiny", **SETTINGS, steps=4, env=later).ok()["status"] == "skipped"
    again = headrace("train", STOPPED, env=later).ok()
    assert [name for name, stage in again["stages"].items() if not stage["cached"]] == ["discover"]


def test_a_new_setting_counts_once_it_is_used_or_has_another_default(later, release_in_bucket):
    def is_finished(env, **changes):
        settings = SETTINGS | {"steps": 4} | changes
        return (
            Started("-P", "-c", IS_FINISHED, "tiny", **settings, program=sys.executable, as_json=False, env=env)
            .finish()
            .ok()
        )

    other_default = later | {"Z_LOSS_DEFAULT": "0.1"}
    assert not is_finished(later, z_loss=0.1) and not is_finished(other_default)
    assert is_finished(other_default, z_loss=0)
    assert headrace("config", STOPPED, env=other_default).ok()["training"]["z_loss"] == 0


def test_a_stored_run_keeps_its_data_order_and_a_new_one_takes_the_latest(later, release_in_bucket):
    stored = [line["batch_digest"] for line in read_lines(f"{ROOT}/runs/whole/metrics.jsonl")]
    assert headrace("batches", STOPPED, steps=6, env=later).ok()["batch_digests"] == stored
    assert headrace("batches", STOPPED, steps=6, run_name="new", env=later).ok()["batch_digests"] != stored
