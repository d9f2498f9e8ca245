"""Transformer-XL, the loss, the wrapper for a user's model, and build.py, which chooses among the models."""
