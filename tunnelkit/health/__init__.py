"""Telling supervisors how tunnels are doing. Everything here only reads a `Status`, and never dials.

server.py answers probes over HTTP, metrics.py renders its `/metrics` page, and systemd.py tells systemd of readiness.
"""
