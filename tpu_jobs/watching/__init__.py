"""Runs a job's attempts, follows them through their folders, and ends them."""
