"""Jobs, from their source through a model's queue to their answer."""
