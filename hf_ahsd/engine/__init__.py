"""Admits requests, reads their prompts, and decodes them round by round."""
