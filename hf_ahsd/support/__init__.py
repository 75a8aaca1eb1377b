"""Small helpers that know nothing of speculative decoding."""
