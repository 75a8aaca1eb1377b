"""Holds answers to a JSON schema."""
