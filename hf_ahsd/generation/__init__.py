"""Turns a call of transformers' `generate` into a request for the engine, and back."""
