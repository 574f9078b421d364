"""Checks of a board and its broker. They are safe to run beside a daemon."""
