"""The only users of paho and HTTP."""

LARGE_PAYLOAD_BYTES = 256 * 1024
"""A larger payload is written by itself, since copying it costs more than a system call."""
