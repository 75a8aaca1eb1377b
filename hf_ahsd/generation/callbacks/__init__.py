"""Runs logits processors and stopping criteria as plain decoding would."""
