"""TPU slices on Google Cloud: taking them, shipping the job to them, and giving them back."""
