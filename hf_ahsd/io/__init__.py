"""Loads models, reads data, and stores runs."""
