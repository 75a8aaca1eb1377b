"""Loads drafts by name, and chooses one for `assistant_model="auto"`."""
