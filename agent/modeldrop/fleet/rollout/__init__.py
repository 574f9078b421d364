"""Deploying to a fleet in waves."""
