"""The public calls: they validate their arguments and make one call into the core."""
