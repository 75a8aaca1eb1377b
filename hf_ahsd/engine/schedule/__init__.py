"""Decides how far to draft, which guesses to verify, and which rows share a pass."""
