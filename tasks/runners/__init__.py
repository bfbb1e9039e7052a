"""What a stage is, and the two ways to call one: as a plain function, or as a Prefect task."""
