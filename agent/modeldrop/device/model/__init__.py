"""One model on a device: its state, the decisions about it, and its workers."""
