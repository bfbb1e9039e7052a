import pytest

from configs.loader import load_config
from headrace.errors import SettingsError
from tasks.reports.summary import RunSummary
from tasks.trials import TrialResult, edge_warnings, trials_of


def grid(*vary):
    return trials_of(vary, lambda values: load_config(["tiny", *values]))


def test_values_are_read_as_people_type_them():
    trials = grid(" training.learning_rate = 1e-3, 0.001,'3e-3',", "quality_filters=[], [c4, fineweb],c4")
    assert [each.values for each in trials] == [
        {"learning_rate": rate, "quality_filters": filters}
        for rate in (0.001, 0.003)
        for filters in ([], ["c4", "fineweb"], ["c4"])
    ]
    assert trials[-1].config.training.learning_rate == 0.003
    assert len(grid("steps=1", "steps=2")) == 2


def test_each_trial_has_a_folder_of_its_own_whatever_its_values():
    trials = [*grid("learning_rate=1e-5,0.01"), *grid(f"sample_prompt=../a,../b,{'x' * 300}")]
    names = [each.named_after("t").config.output.run_name for each in trials]
    assert names[:2] == ["t-learning_rate-1e-05", "t-learning_rate-0.01"] and len({*names}) == 5
    assert all(load_config([f"run_name={name}"]).output.run_name == name for name in names)


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ([], "Say what to vary"),
        (["learning_rate"], "KEY=A,B,C"),
        (["learning_rate=,"], "KEY=A,B,C"),
        (["learning_rte=1,2"], "Did you mean learning_rate"),
        (["learning_rate=1e-3,fast"], "learning_rate=fast"),
        (["run_name=a,b"], "cannot be varied"),
        (["base_num_query_heads=4,6", "base_num_kv_heads=2,4"], "4 does not divide base_num_query_heads=6"),
    ],
)
def test_a_bad_grid_is_refused_with_its_cause(vary, cause):
    with pytest.raises(SettingsError, match=cause):
        grid(*vary)


@pytest.mark.parametrize(
    ("vary", "best", "advice"),
    [
        ("learning_rate=3e-3,1e-3,1e-2", 0, None),
        ("learning_rate=3e-3,1e-3,1e-2", 1, "Add a lower"),
        ("learning_rate=3e-3,1e-3,1e-2", 2, "Add a higher"),
        ("adam_weight_decay=0,0.1", 0, None),  # there is nothing below
        ("init_weights_seed=1,2", 1, None),
        ("packing=true,false", 0, None),
        ("opt_type=adamw,muon", 1, None),
    ],
)
def test_the_edge_warning_is_for_numbers_that_could_go_on(vary, best, advice):
    trials = grid(vary)
    assert [advice in warning for warning in edge_warnings(trials[best], trials)] == ([True] if advice else [])


@pytest.mark.parametrize(
    ("error", "stopped_by"),
    [
        ("Training diverged: 9 of its 12 steps were skipped.", "divergence"),
        ("The run is paused, and holds no machines.", "pause"),
        ("No space left on device.", None),
    ],
)
def test_an_earlier_release_s_summary_told_the_cause_only_in_words(tmp_path, error, stopped_by):
    names = dict.fromkeys(("run_name", "run_dir", "model_name", "started_at"), "")
    RunSummary(status="failed", error=error, stages={}, **names).save(tmp_path / "summary.json")
    summary = RunSummary.load(tmp_path / "summary.json")
    assert summary.stopped_by == stopped_by
    assert TrialResult(None, summary).status == ("diverged" if stopped_by == "divergence" else "failed")
