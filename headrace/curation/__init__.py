"""Decides which training documents are kept, and accounts for the others."""
