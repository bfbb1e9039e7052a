"""What runs inside the job: step, loop, evaluation, metrics."""
