"""Accounting for what a model was taught, and making it forget."""
