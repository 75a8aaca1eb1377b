"""Reads the checkpoints that other libraries have quantized, a tensor at a time."""
