"""`modeldrop demo`: a broker, a device and an operator on one machine."""
