"""Reads users' prompt files and data sets."""
