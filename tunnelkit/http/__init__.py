"""HTTP straight over SSH channels, with no local port.

    async with httpx2.AsyncClient(transport=Transport(tunnel)) as client:
        await client.get("http://grafana.internal:3000/api/health")

`transport` is the public httpx2 transport, and decides which requests may be sent again. Beneath it, `backend` gives
httpcore's connection pool a tunnel's streams in place of sockets. The Consul and fleet adapters share the other two
modules: `rest` makes requests to a JSON API, and `diffs` shows what a change would do.
"""

from tunnelkit.http.transport import Transport

__all__ = ["Transport"]
