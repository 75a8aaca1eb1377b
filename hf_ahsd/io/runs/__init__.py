"""Stores a long run as it goes, so that it can resume."""
