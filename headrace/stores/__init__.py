"""What Headrace keeps of its runs: their folders and the model registry."""
