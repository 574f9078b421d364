"""The daemon's side of cameras, microphones, files and folders. Imported only if one is set."""
