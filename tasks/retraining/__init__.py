"""Retraining: the stages of a night, its gate and its quarantine. `flows/retraining.py` gives their order."""
