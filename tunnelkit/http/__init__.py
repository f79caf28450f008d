"""HTTP straight over SSH channels, with no local port.

async with httpx2.AsyncClient(transport=Transport(tunnel)) as client:
    await client.get("http://grafana.internal:3000/api/health")
"""

from tunnelkit.http.transport import Transport

__all__ = ["Transport"]
