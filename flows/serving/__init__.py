"""Prefect's shell around the flows: its server, deployments, run form, buttons and alerts."""
