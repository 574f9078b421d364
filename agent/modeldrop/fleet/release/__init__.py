"""Building a release from a model's files."""
