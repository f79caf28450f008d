import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tunnelkit
from tests.lab import programs
from tests.lab.agent import Agent
from tests.lab.link import FaultyLink
from tests.lab.quiz import Quiz
from tests.lab.sshd import Sshd
from tests.lab.target import Target
from tests.lab.wine import outside_sshd
from tunnelkit.runtime.limits import raise_descriptor_limit
from tunnelkit.ssh import pace

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
raise_descriptor_limit()

_FOREIGN = ("TUNNELKIT_", "SSH_", "XDG_", "CONSUL_", "FLEETCTL_", "TF_")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the tests that need sshd or another server")


def pytest_configure(config):
    programs.is_quick = config.option.quick
    if programs.is_quick:
        config.option.reportchars = "fE"  # Otherwise every skipped test would be listed.


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A scratch HOME, short enough for socket paths, and none of the developer's settings or agent."""
    folder = Path(tempfile.mkdtemp(prefix="tk-"))
    for name in list(os.environ):
        if name.startswith(_FOREIGN) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def no_remembered_failures():
    """Tests share servers and ports, so one test's failed dials would delay the next test's."""
    pace.forget_all()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """A stock server that tests share, and so do not stop or change."""
    if sys.platform == "win32":
        yield outside_sshd()
        return
    with Sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def make_sshd(stack, tmp_path_factory):
    """Start a server of the test's own, from sshd_config lines."""
    return lambda *options, **more: stack.enter_context(Sshd(tmp_path_factory.mktemp("sshd"), *options, **more))


@pytest.fixture
def make_link(stack):
    """Put a FaultyLink before a server. Its `address` is the gateway to give to tunnelkit."""

    def make(server, **options):
        link = stack.enter_context(FaultyLink(server.port, **options))
        link.address = f"{server.user}@127.0.0.1:{link.port}"
        return link

    return make


@pytest.fixture
def link(sshd, make_link):
    return make_link(sshd)


@pytest.fixture
async def tunnel(sshd, link):
    """One with no forward, through `link`. pytest-asyncio enters and leaves it in different tasks."""
    async with tunnelkit.open(link.address, **sshd.settings) as tunnel:
        yield tunnel


@pytest.fixture
def make_target(stack):
    return lambda *args, **options: stack.enter_context(Target(*args, **options))


@pytest.fixture
def echo(make_target):
    return make_target()


@pytest.fixture
def make_quiz(stack):
    return lambda *args, **options: stack.enter_context(Quiz(*args, **options))


@pytest.fixture
def make_agent(stack, monkeypatch):
    """Start an agent with these keys, and make it the one in SSH_AUTH_SOCK."""

    def make(*keys):
        agent = stack.enter_context(Agent(*keys))
        monkeypatch.setenv("SSH_AUTH_SOCK", agent.path)
        return agent

    return make
