"""One module for each section of `scripts/bench`, with a `run` that takes the rig."""
