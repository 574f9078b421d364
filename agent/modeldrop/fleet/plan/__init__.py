"""The fleet file: reading it, comparing it with the broker, applying it, and writing it."""
