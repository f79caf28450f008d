"""OpenSSH's sshd, run as the current user from a scratch folder."""

import contextlib
import getpass
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.lab.processes import started_with, state, working_folder
from tests.lab.programs import need
from tests.lab.waiting import free_port, until


def make_key(path, kind="ed25519", *options):
    """Write a key pair with ssh-keygen; later options override the empty passphrase."""
    subprocess.run([need("ssh-keygen"), "-q", "-t", kind, "-N", "", "-C", "lab", *options, "-f", path], check=True)
    return Path(path)


def public(key):
    """`TYPE BASE64` of a private key's path."""
    return " ".join(Path(f"{key}.pub").read_text().split()[:2])


def descendants(pid):
    children = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(int(stat.read_text().rpartition(")")[2].split()[1]), []).append(int(stat.parent.name))
    found = list(children.get(pid, ()))
    for child in found:
        found += children.get(child, ())
    return found


def _signal(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


class Sshd:
    """`options` are sshd_config lines, which override the lab's. They can be changed before a `restart`."""

    def __init__(self, folder, *options, program=None, host="127.0.0.1"):
        self.host = host
        self.folder, self.options, self.program = Path(folder), list(options), program or need("sshd")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.user, self.port = getpass.getuser(), free_port()
        self.host_key, self.key = make_key(self.folder / "host_key"), make_key(self.folder / "user_key")
        self.authorized_keys = self.folder / "authorized_keys"
        self.authorized_keys.write_text(public(self.key) + "\n")
        self.known_hosts = self.folder / "known_hosts"
        self.known_hosts.write_text(f"{host} {public(self.host_key)}\n")  # a bare name serves any port
        self.log = self.folder / "log"
        self.process = None
        self.environment = {
            "HOME": self.folder,
            "TMPDIR": self.folder,
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        }

    @property
    def far_ends(self):
        """The ids of those that its sessions have started, and that have left them."""
        return [pid for pid in started_with(self.folder, "tunnelkit python") if working_folder(pid) == "/"]

    @property
    def address(self):
        return f"{self.user}@{self.host}:{self.port}"

    @property
    def settings(self):
        return {"key": str(self.key), "known_hosts": str(self.known_hosts), "ssh_config": "none"}

    @property
    def flags(self):
        return ["-i", str(self.key), "--known-hosts", str(self.known_hosts), "-F", "none"]

    def start(self):
        if os.geteuid() == 0:
            for folder in ("/run/sshd", "/var/empty"):  # the empty folders that it confines itself to
                os.makedirs(folder, 0o755, exist_ok=True)
        lines = [
            *self.options,
            f"ListenAddress {self.host}:{self.port}",
            f"HostKey {self.host_key}",
            f"AuthorizedKeysFile {self.authorized_keys}",
            "SetEnv " + " ".join(f"{name}={value}" for name, value in self.environment.items()),
            "PidFile none",
            "StrictModes no",
            "PermitRootLogin yes",
            "PermitUserRC no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "LogLevel VERBOSE",
        ]
        if not any(line.startswith("MaxStartups") for line in self.options):  # In older releases the last line wins.
            lines.append("MaxStartups 200")
        config = self.folder / "sshd_config"
        probe = [self.program, "-t", "-f", "/dev/null", "-h", self.host_key, "-o", "PerSourcePenalties no"]
        has_own_penalties = any(line.startswith("PerSourcePenalties") for line in self.options)
        if not has_own_penalties and subprocess.run(probe, capture_output=True).returncode == 0:
            lines.append("PerSourcePenalties no")
        config.write_text("\n".join(lines) + "\n")
        self.log.touch()
        starts = self.count("Server listening")
        self.process = subprocess.Popen(
            [self.program, "-D", "-f", config, "-E", self.log],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        until(lambda: self.count("Server listening") > starts or self.process.poll() is not None, "sshd")
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self):
        """Kill the listener and every session."""
        if self.process is not None:
            stopped = set()
            # All are stopped before any is killed: one that forked meanwhile would leave an orphan holding its link.
            while running := {self.process.pid, *descendants(self.process.pid)} - stopped:
                for pid in running:
                    _signal(pid, signal.SIGSTOP)
                stopped.update(running)
                until(lambda: all(state(pid) not in ("R", "S") for pid in stopped), "sshd to stop")
            for pid in stopped:
                _signal(pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def restart(self):
        self.stop()
        self.start()

    def count(self, text):
        """How often the log has this text."""
        return self.log.read_text(errors="replace").count(text)

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()
        for pid in self.far_ends:
            _signal(pid, signal.SIGTERM)
