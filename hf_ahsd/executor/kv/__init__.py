"""The key-value cache, with a slot for each row, and the prefixes that rows share."""
