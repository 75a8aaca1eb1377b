"""Decides which guesses are kept: at the gate before a pass, and by the target after it."""
