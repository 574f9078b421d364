"""Signing, publishing and confirming deployments."""
