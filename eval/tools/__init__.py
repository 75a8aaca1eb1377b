"""Aids for changing the code, which measure nothing for the manual."""
