"""Consul's API, and the health watch behind `consul://` targets. A tunnel loads it only for such a target."""
