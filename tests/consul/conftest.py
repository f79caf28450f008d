import pytest

from tests.lab.consul import Agent
from tunnelkit.consul import Consul


@pytest.fixture(scope="session")
def shared_agent(tmp_path_factory):
    with Agent(tmp_path_factory.mktemp("consul")) as agent:
        yield agent


@pytest.fixture
def agent(shared_agent):
    shared_agent.clear()
    return shared_agent


@pytest.fixture
async def consul(tunnel, agent):
    async with Consul(tunnel, agent.address) as consul:
        yield consul
