import os
import subprocess
import sys

import pytest

from tests.lab.named import cli, own_folder, state_folder, write_file  # noqa: F401
from tests.lab.programs import TOOLS, missing
from tests.lab.waiting import PATIENCE


@pytest.fixture
def first_release():
    """Runs the command of tunnelkit 0.1, with the asyncssh of its day. tests/run installs both."""
    folder = TOOLS / "first-release"
    if not (folder / "tunnelkit_cli").exists():
        missing("tunnelkit 0.1", "it with tests/run, in a clone that has the project's history")

    def run(*arguments):
        command = [sys.executable, "-P", "-m", "tunnelkit_cli", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(folder)}
        return subprocess.run(command, env=environment, input="", capture_output=True, text=True, timeout=PATIENCE)

    return run
