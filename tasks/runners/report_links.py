"""Where a browser finds a run's report and its model's history."""

import os
import urllib.parse

from prefect.runtime import flow_run
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.variables import Variable

from headrace import storage
from headrace.registry import Registry
from headrace.run_folder import RunFolder
from tasks.reports.description import Description
from tasks.reports.overview import Fact
from tasks.reports.summary import RunSummary
from tasks.runners.progress_artifact import server_may_fail

# Where `serve` shows them: in its own runs' environment, and on the server for runs that others start.
REPORTS_URL, REPORTS_VARIABLE = "HEADRACE_REPORTS_URL", "headrace-reports-url"


def url_of(page: str, base: str, flow_run_id: object) -> str:
    """`base` is the output folder that holds the page. Empty if neither `serve` nor the bucket shows it."""
    served = os.environ.get(REPORTS_URL)
    if not served:
        # Without retries, since a cancelled run has only seconds.
        with (
            server_may_fail("the question for the reports' address"),
            temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
        ):
            served = str(Variable.get(REPORTS_VARIABLE, "", _sync=True))  # type: ignore[call-overload]
    if served and flow_run_id:
        return f"{served.rstrip('/')}/{flow_run_id}{urllib.parse.quote(page.removeprefix(base))}"
    own = storage.link_to(page)
    return own if own.startswith("https://") else ""


def with_link(description: Description, base: str, flow_run_id: object) -> Description:
    """In place of the path of its whole `page`, if it has one."""
    url = description.counts.get("page") and url_of(description.counts["page"], base, flow_run_id)
    return description._replace(counts={}, links=[("Open the whole page", url)]) if url else description


def links_of(summary: RunSummary, flow_run_id: object) -> list[Fact]:
    base = summary.run_dir.rpartition("/")[0]
    pages = {"Open the report": RunFolder(summary.run_dir).report}
    if flow_run.flow_name == "retrain":
        pages["Open the model's history"] = Registry(base, summary.model_name).history
    links = ((text, url_of(page, base, flow_run_id)) for text, page in pages.items())
    return [(text, url) for text, url in links if url]
