"""Sending jobs to devices and reading their results."""
