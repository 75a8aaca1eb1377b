"""The release, in a module that an exported folder carries too."""

__version__ = "0.4.0"
