"""The command that runs each contender, with its own defaults."""

import sys

from tests.lab.command import TUNNELKIT
from tests.lab.programs import need

TITLES = {
    "tcp": "plain TCP",
    "ssh": "`ssh -N -L`",
    "ssh-session": "with a session",
    "ssh-gcm": "with AES-GCM",
    "asyncssh": "asyncssh",
    "sshtunnel": "sshtunnel",
    "command": "`tunnelkit open`",
    "with": "`with`",
    "async-with": "`async with`",
    "links": "`--links 8`",
    "resume": "`--resume`",
    "resume-links": "both",
    "four": "`--resume --links 4`",
    "forward": "a forward",
    "routed": "`--route`",
    "swapped": "as in Docker",
}
FLAGS = {
    "command": [],
    "links": ["--links", "8"],
    "resume": ["--resume"],
    "resume-links": ["--resume", "--links", "8"],
    "four": ["--resume", "--links", "4"],
}
OURS = [*FLAGS, "with", "async-with", "routed", "swapped"]

_OPEN = "tunnelkit.open('{user}@{host}:{port}', '{local}:{host}:{target}', key={key!r}, known_hosts={hosts!r})"
_SCRIPTS = {
    "asyncssh": """
import asyncio, asyncssh
async def main():
    link = await asyncssh.connect({host!r}, {port}, username={user!r}, client_keys=[{key!r}], known_hosts={hosts!r})
    await (await link.forward_local_port('127.0.0.1', {local}, {host!r}, {target})).wait_closed()
asyncio.run(main())
""",
    "sshtunnel": """
import sshtunnel, threading
with sshtunnel.open_tunnel(({host!r}, {port}), ssh_username={user!r}, ssh_pkey={key!r},
        local_bind_address=('127.0.0.1', {local}), remote_bind_address=({host!r}, {target})):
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
    """The target is on the gateway's own machine."""
    host, key, hosts = sshd.host, str(sshd.key), str(sshd.known_hosts)
    forward = f"{local}:{host}:{target}"
    if name in _SCRIPTS:
        values = {"user": sshd.user, "host": host, "port": port, "local": local, "target": target}
        return [sys.executable, "-P", "-c", _SCRIPTS[name].format(**values, key=key, hosts=hosts)]
    if name in FLAGS:
        login = ["-i", key, "--known-hosts", hosts]
        return [TUNNELKIT, "open", f"{sshd.user}@{host}:{port}", forward, *login, *FLAGS[name]]
    login = ["-F", "none", "-i", key, "-o", f"UserKnownHostsFile={hosts}", "-p", str(port), f"{sshd.user}@{host}"]
    more = {"ssh": ["-N"], "ssh-gcm": ["-N", "-c", "aes128-gcm@openssh.com"], "ssh-session": ["sleep 600"]}[name]
    return [need("ssh"), "-L", forward, *login, *more]
