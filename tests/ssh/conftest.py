import pytest

import tunnelkit


@pytest.fixture
def connect():
    """Open a tunnel and close it. Settings override the server's own."""

    async def connect(server, gateway=None, **settings):
        async with tunnelkit.open(gateway or server.address, **server.settings | settings) as tunnel:
            return tunnel.status().state == "up"

    return connect
