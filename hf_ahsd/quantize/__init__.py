"""Faster linear layers for a CPU: packed without loss, or rounded to int8 or int4."""
