"""In a module of its own, so that reading it imports nothing of the public API."""

__version__ = "0.2.0"
