"""What a job and its watcher tell each other, through the job's folder."""
