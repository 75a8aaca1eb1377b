"""Running models: the cache, the forward passes, and what a pass costs."""
