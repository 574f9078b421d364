"""Programs that modeldrop is measured against. Each may run in an environment of its own."""
