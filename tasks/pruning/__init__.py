"""Which runs, registry files and cache entries are no longer needed."""
