"""Sends alerts through `alert_block`, once each. Nothing here can fail a run."""

import contextlib
import contextvars
import logging
import re
import threading
from collections.abc import Sequence

from configs.run_config import RunConfig
from flows.serving.prefect_settings import apply_defaults
from headrace.errors import HeadraceError
from headrace.registry import Registry
from headrace.schema import Stored
from tasks.reports.alerts import LASTING, Alert, of_failure, of_registry, of_undecided
from tasks.reports.summary import RunSummary

log = logging.getLogger(__name__)

_SECONDS_TO_SEND = 90  # Prefect's client would wait for a server for many minutes
_MOST_UNSENT = 10


class _Mailbox(Stored):
    told: tuple[str, ...] = ()
    unsent: tuple[Alert, ...] = ()  # those that the registry cannot give again


def _mailbox(config: RunConfig) -> _Mailbox:
    with contextlib.suppress(HeadraceError, OSError):  # storage that is down is most worth an alert
        return _Mailbox.load(Registry.of(config.output).alerts)
    return _Mailbox()


def _save(config: RunConfig, mailbox: _Mailbox) -> None:
    with contextlib.suppress(HeadraceError, OSError):
        if mailbox != _mailbox(config):
            mailbox.save(Registry.of(config.output).alerts)


def _notify(slug: str, alert: Alert, flow_run_id: str | None) -> None:
    apply_defaults()
    from prefect.blocks.abstract import NotificationBlock
    from prefect.blocks.core import Block
    from prefect.runtime import flow_run
    from prefect.settings import get_current_settings

    from flows.serving.server import some_server

    with some_server():
        block = Block.load(slug, _sync=True)  # type: ignore[call-arg]
        settings = get_current_settings()
    if not isinstance(block, NotificationBlock):
        raise HeadraceError("it is no notification block")
    body = alert.body
    id = flow_run_id or flow_run.id
    if id and settings.ui_url:
        body += f"\nThe run in Prefect: {settings.ui_url}/runs/flow-run/{id}"
    with block.raise_on_failure():
        # A custom webhook fills in `{{ name }}`, also from its secrets, and an error may quote the data.
        body, subject = (re.sub(r"\{(?=\{)", "{ ", each) for each in (body, alert.subject))
        block.notify(body, subject, _sync=True)  # type: ignore[call-arg, unused-coroutine]


def _was_sent(slug: str, alert: Alert, flow_run_id: str | None) -> bool:
    try:
        _notify(slug, alert, flow_run_id)
    except Exception as error:
        cause = re.sub(r"\w+://\S+", "(address)", str(error)) or "the service refused it"  # the address is a secret
        log.warning("%s", f"An alert could not be sent through {slug}: {cause}")
        return False
    log.info("%s", f"Told {slug}: {alert.subject}")
    return True


def _deliver(
    config: RunConfig, news: Sequence[Alert], stored: Sequence[Alert] = (), flow_run_id: str | None = None
) -> None:
    """`news` is kept until it has been sent. What is `stored` in the registry comes again by itself."""
    slug = config.retraining.alert_block
    mailbox = _mailbox(config)
    known = {*mailbox.told, *(key for each in mailbox.unsent for key in each.keys)}
    unsent = (*mailbox.unsent, *(each for each in news if not known.intersection(each.keys)))[-_MOST_UNSENT:]
    mailbox = mailbox.replace(unsent=unsent)
    _save(config, mailbox)

    def one_by_one(mailbox: _Mailbox) -> None:
        for alert in (*unsent, *stored):
            if _was_sent(slug, alert, flow_run_id):
                left = tuple(each for each in mailbox.unsent if each is not alert)
                mailbox = mailbox.replace(told=(*mailbox.told, *alert.keys), unsent=left)
                _save(config, mailbox)

    sender = threading.Thread(target=contextvars.copy_context().run, args=(one_by_one, mailbox), daemon=True)
    sender.start()
    sender.join(_SECONDS_TO_SEND)
    if sender.is_alive():
        log.warning("%s", f"An alert could not be sent through {slug} within {_SECONDS_TO_SEND} s.")


def send_failure(config: RunConfig, error: str, is_retraining: bool, flow_run_id: str | None = None) -> None:
    """For a run that has no summary."""
    if config.retraining.alert_block:
        _deliver(config, [of_failure(config, error, is_retraining)], flow_run_id=flow_run_id)


def send(config: RunConfig, summary: RunSummary, is_retraining: bool, more: Sequence[Alert] = ()) -> None:
    """What holds night after night is told once, and again only after a night on which it did not hold."""
    if not config.retraining.alert_block or summary.status == "cancelled":
        return
    news, stored, mailbox = [*more], [], _mailbox(config)
    if summary.status == "failed":
        news.append(of_failure(config, summary.error or "", is_retraining, summary.run_dir))
    if summary.promotion == "undecided":
        news.append(of_undecided(config, summary))
    if is_retraining:
        holding = {key for each in news for key in each.keys}
        # A night that failed or was skipped says nothing about what it did not get to.
        ended: tuple[str, ...] = (LASTING,) if summary.promotion else () if summary.error else (f"{LASTING}failed",)
        ended += (f"{LASTING}publishing",) if summary.published else ()
        told = tuple(key for key in mailbox.told if key in holding or not key.startswith(ended))
        _save(config, mailbox.replace(told=told))
        with contextlib.suppress(HeadraceError, OSError):
            stored = of_registry(config, Registry.of(config.output).read(), told)
    _deliver(config, news, stored)
