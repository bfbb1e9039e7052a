"""Models as Hugging Face stores them: loading and exporting."""
