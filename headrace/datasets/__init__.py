"""From names and patterns to a manifest and its blocks, and from loose text to a dataset."""
