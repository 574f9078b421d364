"""Demo, benchmark and set-up tools."""
