"""An ssh-agent of the test's own."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.lab.programs import need
from tests.lab.waiting import until


class Agent:
    def __init__(self, *keys):
        self._keys = keys

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="tk-")
        self.path = f"{self._folder.name}/agent"
        self.process = subprocess.Popen([need("ssh-agent"), "-D", "-a", self.path], stdout=subprocess.PIPE)
        self.process.stdout.readline()  # it prints its variables once it listens
        until(Path(self.path).exists, "the agent")
        if self._keys:
            self.add(*self._keys)
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.communicate()
        self._folder.cleanup()

    def add(self, *arguments):
        """Run ssh-add, and return what it printed."""
        env = os.environ | {"SSH_AUTH_SOCK": self.path}
        command = [need("ssh-add"), *arguments]
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout
