"""Runs logits processors as plain decoding would."""
