"""History, audit and clean-up."""
