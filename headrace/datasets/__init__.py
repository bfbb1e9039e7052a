"""From names and patterns to a manifest, and from loose text to a dataset."""
