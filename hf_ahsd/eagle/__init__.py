"""EAGLE-3 heads: drafts of one layer that read the target's hidden states."""
