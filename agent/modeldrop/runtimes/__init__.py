"""Inference engines behind one small protocol. Imported in child processes only."""
