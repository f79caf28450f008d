"""OpenSSH's ssh, as the control: whatever it gets through with one ssh_config, tunnelkit must too."""

import os
import subprocess

from tests.lab.command import tunnelkit
from tests.lab.programs import need
from tests.lab.waiting import PATIENCE


def write_config(home, server, *lines, host="box"):
    """An ssh_config in which `host` leads to `server`. The `lines` come first, so they win."""
    own = ["HostName 127.0.0.1", f"Port {server.port}", f"User {server.user}", "GlobalKnownHostsFile /dev/null"]
    own.append(f"UserKnownHostsFile {server.known_hosts}")
    if server.key and not any(line.startswith("Identity") for line in lines):
        own.append(f"IdentityFile {server.key}")
    path = home / "ssh_config"
    path.write_text("\n".join([f"Host {host}", *lines, *own, ""]))
    return str(path)


def ssh(*arguments, env=None, program=None):
    """Run to the end, with no terminal."""
    return subprocess.run(
        [program or need("ssh"), *map(str, arguments)],
        env=os.environ | (env or {}),
        input="",
        text=True,
        capture_output=True,
        timeout=2 * PATIENCE,
        start_new_session=True,
    )


def both_get_in(config, *flags, gateway="box", env=None):
    """Returns what tunnelkit wrote on stderr."""
    control = ssh("-F", config, *flags, gateway, "echo in", env=env)
    assert (control.returncode, control.stdout) == (0, "in\n"), control.stderr
    ours = tunnelkit("remote", "-F", config, *flags, gateway, "--", "echo in", env=env)
    assert (ours.returncode, ours.stdout) == (0, "in\n"), ours.stderr
    return ours.stderr


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
