"""The ways to compute one pass: the model's own forward, the compiled core, or a lean copy."""
