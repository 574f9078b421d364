"""The child process that decodes a job, runs the model and encodes the result."""
