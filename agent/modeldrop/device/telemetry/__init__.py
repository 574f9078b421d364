"""What a device publishes about itself."""
