"""Talking to a Consul agent through a tunnel, for `consul://` targets and for the `tunnelkit.consul` adapter alike.

- `consul_api` is the one client: the agent's address, token and TLS, and Consul's HTTP conventions.
- `watch` is the one loop that follows an answer as it changes, within a budget of connections.
- `health` reads the instances of a service from Consul's JSON.
- `catalog` runs that loop for each service of a tunnel, and feeds the answers to `forward.instances`.

A tunnel imports this package only once it has a `consul://` target, because httpx2 is slow to load.
"""
