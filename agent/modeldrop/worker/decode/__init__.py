"""Turning a job's payload into input tensors."""
