"""Reads what a model is made of, and makes copies of it, without changing it."""
