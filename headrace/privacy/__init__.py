"""Private values and banned documents, both of which are kept out wherever data is read."""
