"""What differs on Windows. tests/windows runs these under Wine."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tunnelkit as library
from tests.lab.command import tunnelkit
from tests.lab.fleet import FakeFleet
from tests.lab.programs import ROOT
from tests.lab.target import dial, exchange, read_all
from tests.lab.waiting import PATIENCE, until
from tests.lab.web import read_request, reply
from tunnelkit.ssh.ssh_config.resolver import resolve
from tunnelkit.sshtunnel import SSHTunnelForwarder

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="tests/windows runs these")
BULK = bytes(range(256)) * 8192

NETCAT = """
import os, socket, sys, threading
sock = socket.create_connection((sys.argv[1], int(sys.argv[2])))
def feed():
    while data := os.read(0, 65536): sock.sendall(data)
    os._exit(0)
threading.Thread(target=feed, daemon=True).start()
with open(1, "wb") as out:
    while data := sock.recv(65536): out.write(data); out.flush()
os._exit(0)
"""


@pytest.fixture(autouse=True)
def checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, ROOT / "cli"))))


def echoed(port, data=BULK):
    with dial(port) as client:
        sending = threading.Thread(target=lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR)))
        sending.start()
        return read_all(client) == data


def test_the_demo():
    done = tunnelkit("demo")
    assert (done.returncode, done.stderr) == (0, "") and "The same port answered again" in done.stdout


@pytest.mark.parametrize("resume", [False, True])
def test_the_port_outlives_the_link(sshd, link, echo, resume):
    with library.open(link.address, echo.address, resume=resume, **sshd.settings) as tunnel, dial(tunnel.port) as old:
        old.sendall(b"a")
        assert old.recv(1) == b"a"
        link.cut()
        until(lambda: tunnel.status().reconnects)
        assert echoed(tunnel.port)
        if resume:
            old.sendall(b"b")
            assert old.recv(1) == b"b"


async def test_a_jump_host_and_a_reverse_forward_on_the_default_loop(sshd, echo):
    settings = sshd.settings | {"jump": sshd.address, "reverse": f"0:{echo.address}"}
    async with library.open(sshd.address, echo.address, **settings) as tunnel:
        for forward in tunnel.forwards.values():
            assert await asyncio.to_thread(echoed, forward.port)


def test_the_drop_in(sshd, echo):
    arguments = {"ssh_username": sshd.user, "ssh_pkey": str(sshd.key), "remote_bind_address": ("127.0.0.1", echo.port)}
    with SSHTunnelForwarder(("127.0.0.1", sshd.port), **arguments) as server:
        assert exchange(server.local_bind_port) == b"ping"


def test_a_proxy_command_carries_a_tunnel_also_after_an_outage(sshd, link, echo, home):
    (script := home / "net cat.py").write_text(NETCAT)
    option = f'ProxyCommand="{sys.executable}" "{script}" %h %p'
    with library.open(link.address, echo.address, ssh_option=option, **sshd.settings) as tunnel:
        assert echoed(tunnel.port)
        link.cut()
        until(lambda: tunnel.status().reconnects)
        assert echoed(tunnel.port)
    until(lambda: not link.ends, "the command to end")


def test_a_proxy_command_that_fails_is_quoted_and_no_name_can_act_in_it(sshd):
    with pytest.raises(library.GatewayError, match="said: no way"):
        library.start(sshd.address, ssh_option="ProxyCommand=echo no way 1>&2", **sshd.settings)
    with pytest.raises(library.SettingsError, match="shell"):
        resolve("box", file="none", user="a!PATH!", options=["ProxyCommand=nc %r"])


def serve_agent_pipe(name, port):
    """Make a named pipe that leads its first client to a real ssh-agent."""
    import _winapi

    def serve(handle):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as agent:
            _winapi.ConnectNamedPipe(handle, False)
            while True:
                agent.sendall(_winapi.ReadFile(handle, 1 << 16)[0])
                _winapi.WriteFile(handle, agent.recv(1 << 16))

    handle = _winapi.CreateNamedPipe(name, _winapi.PIPE_ACCESS_DUPLEX, 0, 1, 1 << 16, 1 << 16, 0, _winapi.NULL)
    threading.Thread(target=serve, args=[handle], daemon=True).start()


@pytest.mark.parametrize("name", ["openssh-ssh-agent", "other-agent"])
def test_a_key_in_the_agent_behind_a_pipe(sshd, echo, name):
    options = [] if name == "openssh-ssh-agent" else [rf"IdentityAgent \\.\pipe\{name}"]
    settings = {"known_hosts": str(sshd.known_hosts), "ssh_config": "none", "ssh_option": options}
    serve_agent_pipe(rf"\\.\pipe\{name}", sshd.agent_port)
    with library.open(sshd.address, echo.address, **settings) as tunnel:
        assert exchange(tunnel.port) == b"ping"


def test_paths_with_drive_letters_and_backslashes_in_ssh_config(sshd, home):
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(f"Include {home}\\more\\*.conf\r\n")
    (home / "more").mkdir()
    lines = [f"Port {sshd.port}", f"User {sshd.user}", f"IdentityFile {sshd.key}", "UserKnownHostsFile /dev/null"]
    (home / "more/box.conf").write_text("\n".join(["Host box", "HostName 127.0.0.1", *lines]))
    done = tunnelkit("ssh", "-oStrictHostKeyChecking=no", "box", "echo", "in")
    assert done.stdout == "in\n" and not Path("/dev/null").is_file()
    assert resolve("box").global_known_hosts_files[0].startswith(os.environ["PROGRAMDATA"])


def test_run_finds_a_batch_file_and_passes_on_its_status(sshd, echo, home):
    (home / "tool.cmd").write_text("@echo %1\n@exit 7\n")
    variables = {"PATH": f"{home};{os.environ['PATH']}"}
    done = tunnelkit("run", sshd.address, f"db={echo.address}", *sshd.flags, "--", "tool", "{db.host}", env=variables)
    assert (done.returncode, done.stdout.strip()) == (7, "127.0.0.1")


@pytest.mark.parametrize("command", ["remote", "connect"])
def test_every_byte_passes_through_the_standard_streams(sshd, echo, command):
    words = ["--", "cat"] if command == "remote" else [echo.address]
    assert tunnelkit(command, sshd.address, *sshd.flags, *words, input=BULK).stdout == BULK


def test_the_adapters(sshd, make_target, monkeypatch):
    async def consul(reader, writer):
        await read_request(reader)
        entry = b'[{"Key": "a", "Value": "aGk=", "Flags": 0, "CreateIndex": 1, "ModifyIndex": 1, "LockIndex": 0}]'
        writer.write(reply(entry, headers=b"X-Consul-Index: 1\r\n"))

    for name, value in sshd.settings.items():
        monkeypatch.setenv(f"TUNNELKIT_{name.upper()}", value)
    endpoint = f"http://{make_target(FakeFleet().serve).address}"
    assert tunnelkit("fleet", "--tunnel", sshd.address, "--endpoint", endpoint, "units").stdout.startswith("UNIT")
    variables = {"CONSUL_HTTP_ADDR": make_target(consul).address}
    done = tunnelkit("consul", "--via", sshd.address, "kv", "get", "a", env=variables)
    assert (done.stdout, done.stderr) == ("hi", "")


def test_doctor_and_trust(sshd, echo, home):
    assert tunnelkit("trust", sshd.address, "-F", "none").returncode == 0
    done = tunnelkit("doctor", sshd.address, echo.address, "-i", sshd.key, "-F", "none")
    assert done.stdout.endswith("All is well.\n") and str(home) in done.stdout


# Wine gives a process with no console no Ctrl-C, so the signal is raised from a thread, as Windows does for that key.
PRESSING_CTRL_C = """
import signal, sys, threading
threading.Thread(target=lambda: sys.stdin.readline() and signal.raise_signal(signal.SIGINT), daemon=True).start()
"""


@pytest.mark.parametrize("interface", ["command", "library"])
def test_ctrl_c_closes_an_idle_tunnel(sshd, echo, interface):
    code = "from tunnelkit_cli.main import main; main()"
    if interface == "library":
        code = f"""
import tunnelkit
try:
    with tunnelkit.open(*sys.argv[2:4], keepalive=1000, **{sshd.settings!r}) as tunnel:
        print(tunnel.port, flush=True)
        tunnel.wait()
except KeyboardInterrupt:
    sys.exit(130)
"""
    words = [sys.executable, "-c", PRESSING_CTRL_C + code, "open", sshd.address, echo.address, *sshd.flags]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*words, "--keepalive", "1000"], **pipes) as process:
        assert process.stdout.readline()
        _, errors = process.communicate(b"\n", PATIENCE)
    assert process.returncode == 130 and b"Traceback" not in errors


@pytest.mark.parametrize(
    "words",
    [
        ["open", "box", "db:5432", "--detach"],
        ["open", "box", r"C:\run\db.sock:db:5432"],
        ["open", "box", "./db.sock:db:5432"],
        ["open", "box", "-R", "8080:./app.sock"],
        ["open", "box", "db:5432", "-A"],
        ["status", "db"],
        ["ls", "--watch"],
    ],
    ids=" ".join,
)
def test_what_needs_unix_says_so_in_one_line(words):
    done = tunnelkit(*words)
    assert done.returncode and "Unix" in done.stderr and done.stderr.count("\n") == 1, done.stderr
