"""What Headrace asks of Prefect, unless the user's environment says otherwise. Set before Prefect is imported."""

import os

_DEFAULTS = {
    # A local run opens no outside connection.
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
    "PREFECT_RUNNER_PROCESS_LIMIT": "32",  # five long runs must not keep the sweep from starting
    # A run outlasts a restart of its server: requests wait for minutes, and the server remembers whose turn it is.
    "PREFECT_CLIENT_MAX_RETRIES": "8",
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
}


def apply_defaults() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
