"""Runs lm-eval's tasks, in a training job and in one that only scores."""
