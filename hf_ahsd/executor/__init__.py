"""Runs a model: what is known of it, its forwards, its cache, and what a pass costs."""
