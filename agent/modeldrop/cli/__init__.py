"""Arguments and rendering only."""
