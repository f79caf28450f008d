"""The command that runs each contender, with its own defaults."""

import sys

from tests.lab.command import TUNNELKIT
from tests.lab.programs import need

BASELINE = "ssh"
PEERS = ["ssh", "ssh-gcm", "asyncssh", "sshtunnel"]
OURS = ["command", "with", "async-with"]
TITLES = {
    "ssh": "`ssh -L`",
    "ssh-gcm": "`ssh -L`, AES-GCM",
    "asyncssh": "asyncssh",
    "sshtunnel": "sshtunnel",
    "command": "`tunnelkit open`",
    "with": "`with`",
    "async-with": "`async with`",
}

_OPEN = "tunnelkit.open('{user}@127.0.0.1:{port}', '{local}:127.0.0.1:{target}', key={key!r}, known_hosts={hosts!r})"
_SCRIPTS = {
    "asyncssh": """
import asyncio, asyncssh
async def main():
    link = await asyncssh.connect('127.0.0.1', {port}, username={user!r}, client_keys=[{key!r}], known_hosts={hosts!r})
    await (await link.forward_local_port('127.0.0.1', {local}, '127.0.0.1', {target})).wait_closed()
asyncio.run(main())
""",
    "sshtunnel": """
import sshtunnel, threading
with sshtunnel.open_tunnel(('127.0.0.1', {port}), ssh_username={user!r}, ssh_pkey={key!r},
        local_bind_address=('127.0.0.1', {local}), remote_bind_address=('127.0.0.1', {target})):
    threading.Event().wait()
""",
    "with": f"""
import tunnelkit
with {_OPEN} as tunnel:
    tunnel.wait()
""",
    "async-with": f"""
import asyncio, tunnelkit
async def main():
    async with {_OPEN} as tunnel:
        await tunnel.wait()
asyncio.run(main())
""",
}


def command(name, sshd, port, local, target):
    forward, key, hosts = f"{local}:127.0.0.1:{target}", str(sshd.key), str(sshd.known_hosts)
    if name in _SCRIPTS:
        code = _SCRIPTS[name].format(user=sshd.user, port=port, local=local, target=target, key=key, hosts=hosts)
        return [sys.executable, "-P", "-c", code]
    if name == "command":
        return [TUNNELKIT, "open", f"{sshd.user}@127.0.0.1:{port}", forward, "-i", key, "--known-hosts", hosts]
    cipher = ["-c", "aes128-gcm@openssh.com"] if name == "ssh-gcm" else []
    login = ["-F", "none", "-i", key, "-o", f"UserKnownHostsFile={hosts}", "-p", str(port), f"{sshd.user}@127.0.0.1"]
    return [need("ssh"), "-N", "-L", forward, *cipher, *login]
