"""Models in and out: earlier runs and Hugging Face folders."""
