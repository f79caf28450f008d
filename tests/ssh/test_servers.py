"""Each server that tunnelkit claims to work with, and an account that has nothing."""

import os
import subprocess
import sys

import pytest

import tunnelkit
from tests.lab import command
from tests.lab.command import TUNNELKIT
from tests.lab.keys import fingerprint
from tests.lab.programs import need, need_newest_openssh
from tests.lab.sshd import Sshd, make_key, public
from tests.lab.target import exchange
from tests.lab.waiting import PATIENCE, until

AS_STRANGER = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]
"""Runs a command under a uid that has no passwd entry, in a user namespace of its own."""


def need_namespaces():
    if subprocess.run([need("unshare"), "-Urm", *AS_STRANGER, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no user namespaces")


class Dropbear(Sshd):
    """It reads authorized_keys only from the passwd entry's home, so it gets a passwd in a mount namespace."""

    def __init__(self, folder):
        need_namespaces()
        super().__init__(folder, program=need("dropbear"))
        self.user, key = "bear", self.folder / "dropbear_key"
        made = subprocess.run([need("dropbearkey"), "-t", "ed25519", "-f", key], check=True, capture_output=True)
        (self.folder / "host_key.pub").write_bytes(made.stdout.splitlines()[-2])
        (self.folder / "passwd").write_text(f"bear:x:54321:54321::{self.folder}:/bin/sh\n")
        (self.folder / ".ssh").mkdir(0o700)
        self.authorized_keys = self.authorized_keys.rename(self.folder / ".ssh/authorized_keys")
        self.authorized_keys.chmod(0o600)
        self.folder.chmod(0o700)

    def start(self):
        (self.folder / "pid").unlink(missing_ok=True)
        command = ["unshare", "-Urm", "sh", "-c", 'mount --bind passwd /etc/passwd && exec "$@"', "sh", *AS_STRANGER]
        command += [self.program, "-FEs", "-r", "dropbear_key", "-P", "pid", "-p", f"127.0.0.1:{self.port}"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, stderr=log)
        until(lambda: (self.folder / "pid").exists() or self.process.poll() is not None, "dropbear")
        assert self.process.poll() is None, self.log.read_text()
        return self


SERVERS = {
    "the system's OpenSSH": Sshd,
    "the newest OpenSSH": lambda folder: Sshd(folder, program=need_newest_openssh("sshd")),
    "dropbear": Dropbear,
}


@pytest.mark.parametrize("name", SERVERS)
def test_trust_login_forwarding_commands_agent_and_reconnect(name, stack, home, echo, make_agent):
    server, rsa = stack.enter_context(SERVERS[name](home / "server")), make_key(home / "rsa", "rsa", "-b", "2048")
    settings = {"ssh_config": "none", "host_key_policy": "accept-new", "forward_agent": True}
    with pytest.raises(tunnelkit.AuthError, match="Offered"):
        tunnelkit.start(server.address, key=rsa, **settings)
    assert (home / ".ssh/known_hosts").read_text() == f"[127.0.0.1]:{server.port} {public(server.host_key)}\n"
    with pytest.raises(tunnelkit.ChangedHostKeyError):
        tunnelkit.start(server.address, key=server.key, host_key=fingerprint(rsa), **settings)

    server.authorized_keys.write_text(public(rsa) + "\n")
    agent = make_agent(rsa)
    with tunnelkit.open(server.address, echo.address, jump=server.address, **settings) as tunnel:
        for restarts in range(2):
            until(lambda restarts=restarts: tunnel.status().reconnects >= restarts)
            assert exchange(tunnel.port) == b"ping"
            for _ in range(3):
                done = tunnel.remote("ssh-add -l; cat >&2; exit 7", input="text")
                assert (done.exit_status, done.stdout.decode(), done.stderr) == (7, agent.add("-l"), b"text")
            server.restart()


@pytest.mark.parametrize("own_home", ["none", "unreadable"])
def test_a_uid_with_no_passwd_entry(sshd, home, own_home):
    need_namespaces()
    (home / "locked").mkdir(0)
    env = {"PATH": os.environ["PATH"], "TUNNELKIT_KEY": sshd.key.read_text(), "TUNNELKIT_HOST_KEY_POLICY": "accept-new"}
    env |= {"HOME": str(home / "locked")} if own_home == "unreadable" else {}

    def run(gateway):
        command = [*AS_STRANGER, TUNNELKIT, "remote", gateway, "-F", "none", "--", "echo in"]
        return subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=PATIENCE)

    done = run(sshd.address)
    (home / "locked").chmod(0o700)
    assert (done.returncode, done.stdout) == (0, "in\n"), done.stderr
    assert "for this process only" in done.stderr
    if own_home == "none":
        assert "user@host" in run(f"127.0.0.1:{sshd.port}").stderr


def test_the_library_needs_no_account_and_sets_no_variable(sshd, echo):
    need_namespaces()
    code = f"""
import os, tunnelkit
before = dict(os.environ)
with tunnelkit.open({sshd.address!r}, **{sshd.settings!r}) as tunnel:
    print(tunnel.remote("echo in").stdout, dict(os.environ) == before)
"""
    command = [*AS_STRANGER, sys.executable, "-c", code]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout == "b'in\\n' True\n", done.stderr


def test_resume_is_refused_where_the_limits_of_the_server_may_not_hold(stack, home, echo):
    server = stack.enter_context(Dropbear(home / "server"))
    flags = ["-i", server.key, "-F", "none", "--host-key-policy", "accept-new"]
    done = command.tunnelkit("open", server.address, echo.address, "--resume", *flags)
    assert done.returncode == 14 and "not OpenSSH, but SSH-2.0-dropbear" in " ".join(done.stderr.split())
