"""A real notification block on a real Prefect server. Training is stood in for."""

import os
from unittest import mock

import pytest
from prefect.blocks.system import Secret
from prefect.settings import PREFECT_API_URL, temporary_settings

from flows import definitions
from headrace import HeadraceError, SettingsError
from tests.support import stand_in
from tests.support.nights import error_pages, harmful
from tests.support.stand_in import training_stood_in
from tests.support.webhook import Webhook


@pytest.fixture
def webhook(server, model):
    with Webhook() as webhook, temporary_settings({PREFECT_API_URL: server.url}):
        model.settings["alert_block"] = webhook.save_block(server.url, "team")
        yield webhook


def test_each_rejection_quarantine_and_failure_is_told_once(model, webhook):
    model.night("a"), model.night()
    assert not webhook.news()

    bad = model.deliver("bad", harmful("bad"))
    rejected = model.night()
    (message,) = webhook.news()
    assert "rejected" in message["subject"] and all(
        words in message["body"] for words in (rejected["run_name"], "on the set eval", bad, "file://", "history.html")
    )
    junk = model.deliver("junk {{token}}", error_pages())
    model.night("b"), model.night()
    (message,) = webhook.news()
    assert "quarantine" in message["subject"] and "repeats itself" in message["body"] and bad not in message["body"]
    assert junk.replace("{{", "{ {") in message["body"] and "s3cret" not in message["body"]

    for _ in range(2):
        failures = [model.command("retrain", "tiny", max_data_age_hours=1e-9).refused(3) for _ in range(2)]
        (message,) = webhook.news()
        assert "stale" in message["body"] and f"{failures[0]['run_dir']}/report.html" in message["body"]
        model.night()


def test_an_alert_that_fails_fails_no_run_and_goes_out_with_the_next(model, webhook):
    model.night("a")
    model.deliver("junk", error_pages())
    webhook.status = 500
    Secret(value="x").save("mute", overwrite=True)
    for block, words in (
        ("custom-webhook/team", "500"),
        ("custom-webhook/gone", "gone"),
        ("secret/mute", "no notification"),
    ):
        night = model.command("retrain", "tiny", alert_block=block)
        assert night.ok()["status"] == "skipped" and words in night.stderr and "s3cret" not in night.stderr
    model.command("retrain", "tiny", max_data_age_hours=1e-9).refused(3)
    webhook.status = 200
    model.night(), model.night()
    assert [message["subject"].split()[-1] for message in webhook.news()] == ["failed", "quarantine"]
    model.command("retrain", "tiny", alert_block="team").refused(2, "slack-webhook/")


def test_what_lasts_for_many_nights_is_told_once_but_each_run_that_somebody_started(model, webhook):
    def crash(spec, job, model):
        raise HeadraceError(f"The job crashed. Its log is {job.log(0)}")

    with mock.patch.object(stand_in, "_train", crash):
        for command, messages in (("retrain", 1), ("train", 2)):
            for name in "ab":
                model.deliver(name)
                model.command(command, "tiny").refused(1)
            assert len(webhook.news()) == messages
    with mock.patch("tasks.retraining.prune.remove_run", side_effect=OSError("read-only")):
        model.settings |= {"grain_eval_files": "", "keep_runs": 1, "max_stalled_nights": "none"}
        assert {model.night(name)["outcome"] for name in "cde"} == {"undecided"}
    assert sorted(message["subject"].split()[-1] for message in webhook.news()) == ["removed", "undecided"]


@pytest.mark.drill
def test_a_flow_links_to_its_run_and_tells_of_settings_that_it_cannot_use(model, webhook, server):
    model.deliver("a")
    with training_stood_in():
        definitions.retrain(config=model.config)
        assert "The champion is" in server.artifacts(server.last_flow_run())["default-history"]
        for overrides in (["steps=many"], [f"grain_train_files={os.devnull}/none"]):
            with pytest.raises(SettingsError):
                definitions.retrain(config=model.config, overrides=overrides)
            (message,) = webhook.news()
            assert f"/runs/flow-run/{server.last_flow_run()['id']}" in message["body"]
