"""The training job and its launchers. Never imports Prefect."""
