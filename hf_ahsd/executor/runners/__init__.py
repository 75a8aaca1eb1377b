"""Runs a model over the rows of a call, and keeps its cache in step with their text."""
