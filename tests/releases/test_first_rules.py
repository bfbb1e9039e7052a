"""What was started under the first rules goes on under them, also where later ones correct them."""

import json
import pathlib
from unittest import mock

import pytest

from tests.releases import deliveries
from tests.support import corpus
from tests.support.commands import metrics
from tpu_jobs.training.pipelines import Pipelines

RECORDED = json.loads(pathlib.Path(__file__).with_name("deliveries-1.json").read_text())


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("deliveries")), deliveries.write(folder)


@pytest.mark.parametrize("case", RECORDED)
def test_a_saved_state_goes_on_as_it_would_have_and_so_do_the_states_after_it(written, case):
    dataset = deliveries.builder(written[0], written[1][case]).build()
    batches, again, fresh = iter(dataset), iter(dataset), iter(dataset)
    batches.set_state(RECORDED[case]["state"])
    again.set_state(batches.get_state())
    assert deliveries.digests(batches) == deliveries.digests(again) == RECORDED[case]["next"]
    deliveries.digests(fresh)
    assert deliveries.digests(fresh) != RECORDED[case]["next"]  # without the state, the corrections apply


def as_first_released(train, **settings):
    """The run's files then get the form that they had."""
    first_plan = Pipelines.plan
    with (
        mock.patch("tasks.starting.starting_point.LATEST_RULES", 1),
        mock.patch.object(Pipelines, "plan", lambda *given: first_plan(*given).replace(order_version=1)),
    ):
        folder = pathlib.Path(train(**settings).ok()["run_dir"])
    (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace('"rules": 1,', ""))
    return folder


def test_a_stored_run_keeps_its_shards_and_its_padding_and_so_does_its_branch(train, tmp_path):
    for split in ("train", "test"):
        rows = [{"input_ids": [at % 50 + 1] * 9 + [0] * 7, "attention_mask": [1] * 9 + [0] * 7} for at in range(200)]
        corpus.write_shard(tmp_path / f"data/{split}.parquet", rows, "parquet")
    data = {"grain_train_files": tmp_path / "data", "train_data_columns": "input_ids", "tokenize_train_data": False}
    data |= {"learning_rate_schedule_steps": 6}
    whole = metrics(as_first_released(train, **data, run_name="whole", steps=6), "batch_digest")
    as_first_released(train, **data, steps=3)
    assert train(**data, run_name="branch", steps=6, load_full_state_path=tmp_path / "run").ok()
    resumed = train(**data, steps=6)
    assert (
        resumed.ok()["stages"]["discover"]["shards"] == 2 and "named like held-out data: test.parquet" in resumed.stderr
    )
    assert metrics(tmp_path / "run", "batch_digest") == whole == train("batches", **data, steps=6).ok()["batch_digests"]
    assert metrics(tmp_path / "branch", "batch_digest") == whole[3:]
    new = train("batches", **data, run_name="new", steps=-1).ok()
    assert (new["documents"], new["tokens"]) == (200, 200 * 8)
