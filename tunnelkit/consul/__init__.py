"""Consul through a tunnel: KV, config entries and healthy instances.

async with Consul(tunnel, "consul.internal:8500") as consul:
    await consul.kv.sync("nginx/0/", {"confs/a1": "…"})
"""

from tunnelkit.consul.client import Consul
from tunnelkit.consul.config import Applied, Config
from tunnelkit.consul.keys import Entry
from tunnelkit.consul.kv import KV
from tunnelkit.consul.sync import Changes
from tunnelkit.discovery.health import Instance

__all__ = ["KV", "Applied", "Changes", "Config", "Consul", "Entry", "Instance"]
