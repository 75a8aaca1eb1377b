"""Everything that knows how transformers' `generate` works."""
