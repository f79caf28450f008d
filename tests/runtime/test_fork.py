"""A forked child can use the port and exit silently, and never harms its parent's tunnel."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.probe import get
from tests.lab.programs import need
from tests.lab.target import exchange
from tests.lab.waiting import PATIENCE, free_port, until

PING = """
import asyncio, gc, os, socket, sys, tunnelkit, warnings
warnings.filterwarnings("ignore", ".*multi-threaded")  # Python's own, for any program with a thread
def ping(tunnel):
    with socket.create_connection((tunnel["tcp"].host, tunnel["tcp"].port), 30) as sock:
        sock.sendall(b"ping")
        return sock.recv(4).decode()
def in_child(tunnel):
    print(ping(tunnel))
    try:
        print(tunnel.status())
    except tunnelkit.GatewayError as error:
        print("forked" in str(error))
    gc.collect()
    # From Python 3.14, asyncio itself hangs if a child raises SystemExit in the coroutine that forked it.
    os._exit(0) if WORKER == "async" and sys.version_info >= (3, 14) else sys.exit(0)
def in_parent(pid):
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    input()
"""
BLOCKING = """
with tunnelkit.open(*ARGS, worker=WORKER, on_event=lambda event: None, **SETTINGS) as tunnel:
    in_parent(pid) if (pid := os.fork()) else in_child(tunnel)
if not (pid := os.fork()):  # and again, once the tunnel has closed
    sys.exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""
ASYNC = """
async def main():
    async with tunnelkit.open(*ARGS, **SETTINGS) as tunnel:
        await asyncio.to_thread(in_parent, pid) if (pid := os.fork()) else in_child(tunnel)
asyncio.run(main())
print(0)
"""


@pytest.mark.parametrize("proxy", [False, True], ids=["direct", "ProxyCommand"])
@pytest.mark.parametrize("form", ["thread", "process", "async"])
def test_a_child_uses_the_port_and_exits_silently(sshd, link, echo, home, stack, form, proxy):
    settings, port = sshd.settings, free_port()
    if proxy:
        ssh = [
            need("ssh"),
            "-qF",
            "none",
            "-i",
            sshd.key,
            "-o",
            f"UserKnownHostsFile={sshd.known_hosts}",
            "-p",
            sshd.port,
        ]
        settings |= {"ssh_option": f"ProxyCommand={shlex.join(map(str, ssh))} -W %h:%p 127.0.0.1"}
    arguments = (link.address, f"tcp={port}:{echo.address}", f"{home}/in.sock:{echo.address}")
    body = ASYNC if form == "async" else BLOCKING
    code = f"{PING}\nARGS, SETTINGS, WORKER = {arguments!r}, {settings!r}, {form!r}\n{body}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = stack.enter_context(subprocess.Popen([sys.executable, "-uc", code], text=True, **pipes))
    stack.callback(process.kill)
    assert [process.stdout.readline() for _ in range(3)] == ["ping\n", "True\n", "0\n"]
    assert (exchange(port), exchange(f"{home}/in.sock"), link.accepted) == (b"ping", b"ping", 1)
    link.cut()
    until(lambda: link.accepted == 2)
    assert exchange(port) == b"ping"
    assert (*process.communicate("\n", timeout=PATIENCE), process.returncode) == ("0\n", "", 0)


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_gunicorn_with_preload_recycles_its_workers_cleanly(sshd, echo, home, stack, worker):
    (home / "app.py").write_text(f"""{PING}
tunnel = tunnelkit.start({sshd.address!r}, "tcp={echo.address}", worker={worker!r}, **{sshd.settings!r})
def app(environ, start_response):
    start_response("200 OK", [])
    return [f"{{ping(tunnel)}} {{os.getpid()}}".encode()]
""")
    port, log = free_port(), home / "log"
    command = [
        Path(sys.executable).with_name("gunicorn"),
        "--preload",
        "--max-requests",
        "1",
        "-b",
        f"127.0.0.1:{port}",
    ]
    with log.open("w") as output:
        server = stack.enter_context(subprocess.Popen([*command, "app:app"], cwd=home, env=os.environ, stderr=output))
    stack.callback(server.kill)
    replies = [until(lambda: (reply := get(port, "/"))[0] and reply[1]).split() for _ in range(4)]
    assert [word for word, _ in replies] == ["ping"] * 4 and len({pid for _, pid in replies}) == 4
    server.send_signal(signal.SIGTERM)
    assert server.wait(PATIENCE) == 0
    assert [line for line in log.read_text().splitlines() if "[INFO]" not in line] == []
