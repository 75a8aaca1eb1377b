"""Loads a target, its draft and its tokenizer by name, and turns prompts into tokens."""
