"""What people and scripts read about a run: the summary, the report, artifacts and tables."""
