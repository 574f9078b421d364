"""What a board's admins may do from afar. It is imported only if the config names admin keys."""
