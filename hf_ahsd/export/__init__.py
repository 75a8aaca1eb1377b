"""Writes a `custom_generate` folder for the Hub, from the package's own source."""
