import pytest

from headrace.datasets.manifest import Manifest
from tests.support import corpus, pages
from tests.support.commands import metrics
from tests.support.in_process import headrace_in_process

HELD_OUT = [f"Home\n{pages.prose(f'eval {at}', 8)}" for at in range(6)]
OTHERS = [pages.prose(at, 8) for at in range(10)]


def files(folder, train, held_out=HELD_OUT):
    paths = (corpus.write_shard(folder / name, each) for name, each in (("train", train), ("held-out", held_out)))
    return dict(zip(("grain_train_files", "grain_eval_files"), paths))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"validation": "quick"},
        pytest.param({"quality_filters": "c4"}, marks=pytest.mark.drill),
        {"pretokenize": True},
        {"dataset_type": "tfds"},
    ],
)
def test_evaluation_documents_are_in_no_batch(train, tmp_path, settings):
    data = files(tmp_path, [*OTHERS[:5], *HELD_OUT[:3], *OTHERS[5:], HELD_OUT[0]])
    shown = train("batches", steps=-1, run_name="", **data, **settings).ok()
    assert shown["documents"] == 10 and shown["withheld_documents"] == (0 if "pretokenize" in settings else 4)


def test_token_ids_are_withheld_too(train, tmp_path):
    records = [{"text": [at, *range(5, 30)]} for at in range(10)]
    data = files(tmp_path, records, records[:2]) | {"tokenize_train_data": False, "tokenize_eval_data": False}
    assert train("batches", steps=-1, run_name="", **data).ok()["documents"] == 8


def test_a_run_counts_them_and_resumes_with_its_batches_under_other_sets(train, tmp_path):
    data = files(tmp_path, [*OTHERS, *HELD_OUT[:3]])
    first = train(**data, steps=4).ok()
    assert first["stages"]["train"]["withheld_documents"] == 3
    whole = headrace_in_process("batches", tmp_path / "run/settings.yaml", steps=8).ok()["batch_digests"]
    resumed = train(**data | {"grain_eval_files": ""}, steps=8).ok()
    assert metrics(resumed["run_dir"], "batch_digest") == whole
    assert len(Manifest.load(tmp_path / "run/manifest.json").train.withheld) == 3


def test_a_set_that_a_run_gets_later_is_scored_without_what_it_trains_on(train, tmp_path):
    data = files(tmp_path, [*OTHERS, *HELD_OUT[:4]])
    train(**data | {"grain_eval_files": ""}, steps=2).ok()
    assert [train(**data, steps=steps).ok()["evaluations"]["eval"]["documents"] for steps in (2, 4)] == [2, 2]


def test_data_that_is_all_evaluation_data_is_refused(train, tmp_path):
    train(**files(tmp_path, HELD_OUT * 2)).refused(3, "Every training document")
