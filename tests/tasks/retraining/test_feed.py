import os
import time
from unittest import mock

import pytest

from tasks.retraining import feed
from tests.support.nights import error_pages, texts


@pytest.fixture
def later(model):
    """A night that many hours from now."""

    def night(hours, **changes):
        with mock.patch.object(feed, "time", mock.Mock(time=lambda: time.time() + hours * 3600)):
            return model.command("retrain", "tiny", max_data_age_hours=24, **changes)

    return night


def written_in(hours, path):
    os.utime(path, (then := time.time() + hours * 3600, then))


def test_a_dead_feed_fails_until_it_delivers_again(model, later):
    model.night("a")
    assert later(23).ok()["status"] == "skipped"
    assert later(25).refused(3, "stale", "max_data_age_hours=24")["status"] == "failed"
    later(25, force_retraining=True).refused(3, "stale")
    model.deliver("b")
    assert later(25).ok()["promotion"] == "promoted"


def test_old_files_are_stale_however_lately_they_were_trained_on(model, later):
    written_in(-48, model.deliver("a"))
    assert later(0).ok()["promotion"] == "promoted"
    later(0).refused(3, "stale")


def test_touched_files_repeats_and_junk_are_no_sign_of_life_but_a_few_new_documents_are(model, later):
    model.night("a")
    for path in (model.deliver("a"), model.deliver("again", texts("a")[::-1]), model.deliver("junk", error_pages())):
        written_in(25, path)
    assert later(25).refused(3, "stale", "quarantine")["quarantined"] == [path]
    written_in(25, model.deliver("few", texts("few", 1)))
    assert later(25).ok()["status"] == "skipped"
    written_in(50, model.deliver("few", texts("few", 1)))
    later(50).refused(3, "stale")


def test_documents_that_wait_do_not_make_a_forced_night_fresh(model, later):
    model.deliver("a", texts("a", 150))
    assert model.night(steps=8)["waiting_documents"]
    later(25, steps=8, force_retraining=True).refused(3, "stale")
