"""One file a stage, and what records them: the summary, the report and Prefect tasks."""
