"""Draft heads: a layer or two that guess from the target's hidden states."""
