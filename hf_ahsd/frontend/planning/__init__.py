"""Reads a call's settings, and decides whether and how the engine can run it."""
