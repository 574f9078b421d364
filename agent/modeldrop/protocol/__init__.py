"""What goes over the wire and what it means. No I/O."""
