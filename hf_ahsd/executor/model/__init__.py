"""Reads what a model is made of, without changing it."""
