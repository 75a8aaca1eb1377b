"""The compiled core, its checked binding, and the torch code that stands in for it."""
