import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.routing.networks import RESOLVER, ROUTES, Networks, Shell
from tests.sidecar.namespaces import need_namespaces


@pytest.fixture(scope="session")
def _networks():
    need_namespaces()
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="tk-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield Networks(stack, folder)


@pytest.fixture
def networks(_networks):
    """The laptop and the site. A test fails if anything private was tried on the laptop's own network."""
    yield _networks
    _networks.laptop.reset_files()
    assert _networks.take_leaks() == (0, [])


@pytest.fixture(scope="session")
def _shells(_networks):
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def shared_shell(networks, _shells):
    """Gives a Shell with the usual routes, which later tests use too."""
    stack, shells = _shells

    def get(confinement, *flags):
        if (confinement, flags) not in shells:
            shell = Shell(networks, *networks.gateway, *ROUTES, "-v", *flags, confinement=confinement)
            shells[confinement, flags] = stack.enter_context(shell)
        return shells[confinement, flags]

    return get


@pytest.fixture(params=["plain", "docker"])
def shell(shared_shell, request):
    """A Shell for each of the two ways in which the supervisor gets hold of a socket."""
    return shared_shell(request.param)


@pytest.fixture
def dns_shell(shared_shell):
    """A Shell whose routed names are asked of the site's DNS server."""
    return shared_shell("plain", "--dns", f"{RESOLVER}:53")
