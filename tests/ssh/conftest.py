import pytest

import tunnelkit
from tests.lab.agent import Agent


@pytest.fixture
def connect():
    """Open a tunnel and close it. Settings override the server's own."""

    async def connect(server, gateway=None, **settings):
        async with tunnelkit.open(gateway or server.address, **server.settings | settings) as tunnel:
            return tunnel.status().state == "up"

    return connect


@pytest.fixture
def make_agent(stack, monkeypatch):
    """Start an agent with these keys, and make it the one in SSH_AUTH_SOCK."""

    def make(*keys):
        agent = stack.enter_context(Agent(*keys))
        monkeypatch.setenv("SSH_AUTH_SOCK", agent.path)
        return agent

    return make
