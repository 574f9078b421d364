"""A read-only page about a fleet, and its metrics for Prometheus."""
