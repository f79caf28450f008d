"""Finding the programs that tests run."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("LAB_TOOLS") or ROOT / ".test-env" / "tools")
"""Where tests/run puts conda-forge's programs, each package in a folder of its own."""

_PACKAGES = {
    "sshd": "Debian's openssh-server",
    "ssh": "Debian's openssh-client",
    "ssh-add": "Debian's openssh-client",
    "ssh-agent": "Debian's openssh-client",
    "ssh-keygen": "Debian's openssh-client",
    "autossh": "Debian's autossh",
    "dropbear": "Debian's dropbear-bin",
    "dropbearkey": "Debian's dropbear-bin",
    "consul": "conda-forge's consul",
    "redis-server": "conda-forge's redis-server",
    "terraform": "conda-forge's terraform",
}

is_quick = False
"""Whether pytest was given --quick, which skips the tests that need one of these programs or the installed command."""


def skip_if_quick():
    """Call this from a helper that makes a test slow, as starting a server does."""
    if is_quick:
        pytest.skip("--quick leaves out the slow tests")


def need(name):
    """The path of a program. Without it the test is skipped or, with CI=true, fails."""
    skip_if_quick()
    own = TOOLS / name / "bin"
    places = [own, os.environ["PATH"], "/usr/sbin", "/sbin", TOOLS / "openssh" / "bin"]
    return shutil.which(name, path=os.pathsep.join(map(str, places))) or missing(name, _PACKAGES.get(name, name))


def need_newest_openssh(name):
    skip_if_quick()
    path = TOOLS / "openssh" / "bin" / name
    return str(path) if path.exists() else missing(f"the newest {name}", "micromamba and run tests/run")


def missing(what, package):
    skip_if_quick()
    message = f"{what} is missing: install {package}"
    pytest.fail(message) if os.environ.get("CI") == "true" else pytest.skip(message)
