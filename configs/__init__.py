"""A run's typed settings, their loader and the presets."""
