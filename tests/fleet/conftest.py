import pytest

import tunnelkit
from tests.lab.fleet import FakeFleet
from tunnelkit.fleet import Fleet


@pytest.fixture
def fake():
    return FakeFleet()


@pytest.fixture
def fleet_socket(fake, make_target, home):
    return make_target(fake.serve, home / "fleet's socket")


@pytest.fixture
async def tunnel(sshd):
    async with tunnelkit.open(sshd.address, **sshd.settings) as tunnel:
        yield tunnel


@pytest.fixture
async def fleet(tunnel, fleet_socket):
    async with Fleet(tunnel, fleet_socket.address) as fleet:
        yield fleet
