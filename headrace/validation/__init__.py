"""Checks shards before anything is spent on them."""
