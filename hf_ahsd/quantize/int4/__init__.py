"""Turns an int8 model into an int4 one, by fitting its weights to sample text."""
