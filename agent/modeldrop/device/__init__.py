"""The daemon: store, updates, routing, health."""
