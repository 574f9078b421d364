"""The parent's side of workers: start, deadline, replace, time, tune."""
