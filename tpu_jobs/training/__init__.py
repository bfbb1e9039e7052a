"""What runs inside the job: step, loop, checkpoints, metrics."""
