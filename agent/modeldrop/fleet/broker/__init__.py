"""The operator's connection to the broker, and the fleet as seen through it."""
