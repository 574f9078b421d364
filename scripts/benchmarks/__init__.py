"""What `scripts/bench` runs. docs/performance.md gives the method."""
