"""Lets a draft with another vocabulary or tokenizer guess in the target's tokens."""
