"""Checking a model's answers against samples or against another model."""
