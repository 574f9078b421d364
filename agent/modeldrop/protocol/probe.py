"""What `doctor` sends to learn whether it may write a topic."""

PROBE_PAYLOAD = b'{"probe": "modeldrop doctor"}'
"""Never retained. Whoever reads a device's topics ignores it."""
