"""Consul through a tunnel: KV, config entries and healthy instances.

    async with Consul(tunnel, "consul.internal:8500") as consul:
        await consul.kv.sync("nginx/0/", {"confs/a1": "…"})

`client` is the entry point, and makes its requests with the client in `tunnelkit.discovery`. It has two halves:

- `kv` is the key-value store. `keys` checks keys, `sync` plans and carries out a sync, and `patterns` matches the
  keys that a sync leaves alone.
- `config` applies config entries. `hcl` parses a file, `documents` turns the result into a request, and `comparison`
  decides whether Consul holds that already. Both go by the table in `kinds`. `origins` finds a field's line.
"""

from tunnelkit.consul.client import Consul
from tunnelkit.consul.config import Applied, Config
from tunnelkit.consul.keys import Entry
from tunnelkit.consul.kv import KV
from tunnelkit.consul.sync import Changes
from tunnelkit.discovery.health import Instance

__all__ = ["KV", "Applied", "Changes", "Config", "Consul", "Entry", "Instance"]
