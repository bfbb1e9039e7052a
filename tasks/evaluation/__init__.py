"""Scores a model: with which settings, from the cache or a job, beside another, and into its run's record."""
