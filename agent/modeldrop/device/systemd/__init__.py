"""Running as a systemd service."""
