"""Inspect model files, and build variants of them for other runtimes."""
