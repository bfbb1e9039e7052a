"""Sends alerts through `alert_block`, once each. Nothing here can fail a run."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterable

from configs.run_config import RunConfig
from flows.prefect_settings import apply_defaults
from headrace.errors import HeadraceError
from headrace.schema import Stored
from tasks.reports.alerts import FAILURE, Alert, of_failure, of_registry
from tasks.reports.summary import RunSummary

log = logging.getLogger(__name__)

_SECONDS_TO_SEND = 90  # Prefect's client would wait for a server for many minutes


class _Told(Stored):
    keys: tuple[str, ...] = ()


def _told(config: RunConfig) -> set[str]:
    with contextlib.suppress(HeadraceError, OSError):  # storage that is down is most worth an alert
        return {*_Told.load(config.registry.alerts).keys}
    return set()


def _change_told(config: RunConfig, change: Callable[[set[str]], set[str]]) -> None:
    with contextlib.suppress(HeadraceError, OSError):
        if (after := change(before := _told(config))) != before:
            _Told(keys=tuple(sorted(after))).save(config.registry.alerts)


def _notify(slug: str, alert: Alert, flow_run_id: str | None) -> None:
    apply_defaults()
    from prefect.blocks.abstract import NotificationBlock
    from prefect.blocks.core import Block
    from prefect.runtime import flow_run
    from prefect.settings import get_current_settings

    block, settings = Block.load(slug, _sync=True), get_current_settings()  # type: ignore[call-arg]
    if not isinstance(block, NotificationBlock):
        raise HeadraceError("it is no notification block")
    body, id = alert.body, flow_run_id or flow_run.id
    if id and settings.ui_url:
        body += f"\nThe run in Prefect: {settings.ui_url}/runs/flow-run/{id}"
    with block.raise_on_failure():
        # A custom webhook fills in `{{ name }}`, also from its secrets, and an error may quote the data.
        block.notify(body.replace("{{", "{ {"), alert.subject.replace("{{", "{ {"), _sync=True)  # type: ignore[call-arg, unused-coroutine]


def _deliver(config: RunConfig, alerts: Iterable[Alert], flow_run_id: str | None = None) -> None:
    slug = config.retraining.alert_block

    def one_by_one() -> None:
        try:
            for alert in alerts:
                _notify(slug, alert, flow_run_id)
                _change_told(config, set(alert.keys).union)
                log.info("%s", f"Told {slug}: {alert.subject}")
        except Exception as error:
            # A webhook's address is its password, and an HTTP error would show it.
            cause = getattr(getattr(error, "response", None), "status_code", None) or error
            log.warning("%s", f"An alert could not be sent through {slug} ({type(error).__name__}: {cause}).")

    (sender := threading.Thread(target=contextvars.copy_context().run, args=(one_by_one,), daemon=True)).start()
    sender.join(_SECONDS_TO_SEND)
    if sender.is_alive():
        log.warning("%s", f"An alert could not be sent through {slug} within {_SECONDS_TO_SEND} s.")


def send_failure(config: RunConfig, error: str, flow_run_id: str | None = None) -> None:
    """For a run that has no summary."""
    if config.retraining.alert_block and (alert := of_failure(config, error)).keys[0] not in _told(config):
        _deliver(config, [alert], flow_run_id)


def send(config: RunConfig, summary: RunSummary, is_retraining: bool) -> None:
    """Retraining that fails in the same way night after night says so once, until a night has not failed."""
    if not config.retraining.alert_block or summary.status == "cancelled":
        return
    alerts, told = [], _told(config)
    if summary.status == "failed":
        alert = of_failure(config, summary.error or "", f"{summary.run_dir}/report.html")
        if not is_retraining:  # somebody started it, and each start is news
            alerts.append(alert._replace(keys=()))
        elif alert.keys[0] not in told:
            alerts.append(alert)
    elif is_retraining:
        _change_told(config, lambda keys: {key for key in keys if not key.startswith(FAILURE)})
    if is_retraining:
        with contextlib.suppress(HeadraceError, OSError):
            alerts += of_registry(config, config.registry.read(), told)
    _deliver(config, alerts)
