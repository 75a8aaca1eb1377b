"""Passes of a few fixed shapes, which `torch.compile` turns into graphs."""
