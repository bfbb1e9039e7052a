"""The order of the stages (`chain`, `retraining`, `tuning`), one pass through them (`run`), and the two ways in:
Prefect's flows (`definitions`, with their shell in `serving`) and the command line (`cli`)."""
