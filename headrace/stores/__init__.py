"""What Headrace keeps between runs."""
