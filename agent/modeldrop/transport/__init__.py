"""The only users of paho and HTTP."""
