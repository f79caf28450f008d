"""Consul's API, and the health watch behind `consul://` targets. A tunnel loads this only if it has one."""
