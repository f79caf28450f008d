"""Linux namespaces in place of containers. They have no names, so they end with their processes."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.lab.programs import need
from tests.lab.sshd import descendants
from tests.lab.waiting import PATIENCE, until


def need_namespaces():
    if os.geteuid() != 0:
        pytest.skip("namespaces need root")
    if subprocess.run([need("unshare"), "--net", "--mount", "--pid", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("this root may not make namespaces")


class Pid1(subprocess.Popen):
    """A command as PID 1 of a namespace. `terminate` signals it as an engine does; leaving the block kills all."""

    def __init__(self, command, before=(), **options):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115  (closed on leaving)
        options = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log} | options
        super().__init__([*before, need("unshare"), "--pid", "--kill-child", *map(str, command)], **options)

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def inner(self):
        """Its pid as seen from here."""
        return until(lambda: descendants(self.pid), "PID 1")[0]

    def __exit__(self, *error):
        with contextlib.closing(self._log):
            self.kill()
            super().__exit__(*error)


class Host(subprocess.Popen):
    """A network and a mount namespace, with a /run of its own. It lasts until its stdin is closed."""

    def __init__(self):
        script = f"{need('ip')} link set lo up && mount -t tmpfs -o mode=755 run /run && echo up && exec cat"
        command = [need("unshare"), "--net", "--mount", "--propagation", "private", "sh", "-c", script]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.stdout.readline() == b"up\n"
        self.enter = [need("nsenter"), "--target", str(self.pid), "--net", "--mount"]

    def run(self, *command, check=True, **options):
        command = [*self.enter, *map(str, command)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
        assert not (check and done.returncode), done.stderr
        return done

    def ip(self, *lines):
        self.run(need("ip"), "-batch", "-", input="\n".join(lines) + "\n")

    def mount(self, source, target, read_only=False):
        assert target == "/etc/hosts" or target.startswith("/run/"), "the folder would be made on the real machine"
        self.run("mount", "--mkdir", "--bind", *["--read-only"] * read_only, source, target)
