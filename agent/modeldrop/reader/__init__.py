"""The child process that reads one camera, microphone, video file or folder."""
