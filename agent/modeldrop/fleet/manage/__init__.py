"""Managing boards from afar: the fleet's keys, settings, and requests to one device."""
