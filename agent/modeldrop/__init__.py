"""Signed model updates and inference jobs over MQTT, for Linux boards."""

__version__ = "0.1.0"
