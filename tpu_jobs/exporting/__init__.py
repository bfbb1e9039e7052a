"""Hands a trained model to a server."""
