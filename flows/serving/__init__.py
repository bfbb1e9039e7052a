"""Prefect's shell around the flows: its server, deployments, run form, buttons and alerts.

It imports nothing from the root of `flows`, which hands it the flows to serve and the work to run.
"""
