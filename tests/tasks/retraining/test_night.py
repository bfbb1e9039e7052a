"""When a night reads the registry, and what somebody else may change meanwhile."""

import contextlib
from unittest import mock

import pytest

from flows import retraining
from headrace import storage
from tasks.retraining import quarantine, select
from tasks.retraining.night import Night
from tests.support.nights import error_pages, feeds_of, harmful


@contextlib.contextmanager
def just_after(stage, action):
    original = getattr(retraining, stage)

    def followed(*arguments):
        result = original(*arguments)
        action()
        return result

    with mock.patch.object(retraining, stage, followed):
        yield


def test_a_rollback_while_the_data_is_checked_decides_where_the_night_starts(model):
    first, _ = model.night("a"), model.night("b")
    with just_after("validate_delivery", model.registry.roll_back):
        night = model.night("c")
    assert night["stages"]["start"]["parent"].startswith(first["run_dir"])
    assert (night["outcome"], night["new_documents"]) == ("promoted", 40)


def test_a_rollback_during_training_leaves_the_candidate_undecided(model):
    first, _ = model.night("a"), model.night("b")
    with just_after("train_model", model.registry.roll_back):
        night = model.night("c")
    assert (night["outcome"], model.records.champion.run_name) == ("undecided", first["run_name"])
    again = model.night()
    assert (again["outcome"], again["new_documents"]) == ("promoted", 40)


@pytest.mark.parametrize("stage", ["validate_delivery", "train_model"])
def test_a_shard_that_is_released_during_a_night_stays_free_and_is_trained_on_next(model, stage):
    model.night("a")
    junk = model.deliver("junk", error_pages())
    model.night()
    with just_after(stage, lambda: quarantine.release(model.config, junk)):
        night = model.night("b")
    assert (night["outcome"], night["quarantined"], feeds_of(night)) == ("promoted", [], {"a", "b"})
    assert model.night()["new_documents"] == len(error_pages())


def test_making_a_night_or_finding_its_arrivals_writes_nothing_to_the_registry(model):
    def files():
        return list(storage.files_under(model.registry.folder))

    def checked(*arguments):
        before = files()
        arrivals = make_arrivals(*arguments)
        assert arrivals.junk.entries and files() == before
        return arrivals

    Night(model.config)
    assert files() == []
    model.night("a")
    junk, make_arrivals = model.deliver("junk", error_pages()), select.Arrivals
    with mock.patch.object(select, "Arrivals", checked):
        assert model.night("b")["quarantined"] == [junk]


@pytest.mark.parametrize("settings", [{}, {"retrain_on": "new"}])
def test_naming_the_usual_kind_of_night_does_not_spare_a_harmful_shard(model, settings):
    model.night("a")
    bad = model.deliver("bad", harmful("bad"))
    assert model.night(**settings)["quarantined"] == [bad]
