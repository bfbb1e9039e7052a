"""Starts a job, watches it through its folder, and ends it."""
