"""The job that only scores a model: on evaluation sets, and on lm-eval's tasks."""
