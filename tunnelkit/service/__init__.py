"""Tunnels that run by themselves: names and their records, the control socket, signals, health and metrics."""
