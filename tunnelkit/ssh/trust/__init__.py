"""Whether a hop is the host that was asked for."""
