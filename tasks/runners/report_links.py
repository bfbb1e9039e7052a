"""Where a browser finds a run's report and its model's history."""

import os
import urllib.parse

from prefect.variables import Variable

from headrace import storage
from headrace.registry import Registry
from headrace.run_folder import RunFolder
from tasks.reports.overview import Fact
from tasks.reports.summary import RunSummary
from tasks.runners.progress_artifact import server_may_fail

# Where `serve` shows them: in its own runs' environment, and on the server for runs that others start.
REPORTS_URL, REPORTS_VARIABLE = "HEADRACE_REPORTS_URL", "headrace-reports-url"


def url_of(page: str, base: str, flow_run_id: object) -> str:
    """`base` is the output folder that holds the page. Empty if neither `serve` nor the bucket shows it."""
    served = os.environ.get(REPORTS_URL)
    with server_may_fail("the question for the reports' address"):
        served = served or str(Variable.get(REPORTS_VARIABLE, "", _sync=True))  # type: ignore[call-overload]
    if served and flow_run_id:
        return f"{served.rstrip('/')}/{flow_run_id}{urllib.parse.quote(page.removeprefix(base))}"
    own = storage.link_to(page)
    return own if own.startswith("https://") else ""


def links_of(summary: RunSummary, flow_run_id: object) -> list[Fact]:
    base = summary.run_dir.rpartition("/")[0]
    pages = {"Open the report": RunFolder(summary.run_dir).report}
    if summary.waiting_documents is not None:  # a night
        pages["Open the model's history"] = Registry(base, summary.model_name).history
    links = ((text, url_of(page, base, flow_run_id)) for text, page in pages.items())
    return [(text, url) for text, url in links if url]
