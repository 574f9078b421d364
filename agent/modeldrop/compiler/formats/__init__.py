"""Reading model files: one module for each runtime."""
