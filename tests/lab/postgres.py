"""A real Postgres on loopback, which lets anybody in."""

import glob
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.lab.programs import missing
from tests.lab.waiting import free_port, until


class Postgres:
    """`options` go to the server. Its `folder` is its own, and it refuses to run as root."""

    def __init__(self, *options):
        places = os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]])
        self._programs = Path(shutil.which("initdb", path=places) or missing("initdb", "Debian's postgresql")).parent
        self.options, self.port = list(options), free_port()
        self.account = {"user": "nobody"} if os.geteuid() == 0 else {}
        self.folder = Path(tempfile.mkdtemp())
        self.folder.chmod(0o777)

    def command(self, program, port, *arguments):
        return [self._programs / program, "-h", "127.0.0.1", "-p", str(port), "-U", "app", "-d", "postgres", *arguments]

    def __enter__(self):
        quietly = {"cwd": self.folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **self.account}
        subprocess.run([self._programs / "initdb", "-N", "-A", "trust", "-U", "app", "data"], check=True, **quietly)
        where = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        self.process = subprocess.Popen([self._programs / "postgres", *where, *self.options], **quietly)
        until(lambda: subprocess.run(self.command("pg_isready", self.port, "-q")).returncode == 0, "Postgres")
        return self

    def __exit__(self, *error):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()
        shutil.rmtree(self.folder)
