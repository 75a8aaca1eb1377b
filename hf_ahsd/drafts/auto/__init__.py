"""Chooses a draft for `assistant_model="auto"`."""
