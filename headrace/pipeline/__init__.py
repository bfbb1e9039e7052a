"""Shards to batches: blocks, windows and lanes. docs/pipeline.md explains the order."""
