"""Running a model on this machine, with no broker or key: `predict` and `eval`."""
