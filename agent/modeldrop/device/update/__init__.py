"""The work that takes a release from its deployment to the end of its probation."""
