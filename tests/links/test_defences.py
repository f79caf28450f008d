"""Real servers' defences against clients that dial too much: MaxStartups, PerSourcePenalties and `ufw limit`."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import tunnelkit
from tests.lab import command
from tests.lab.named import cli, own_folder, write_file  # noqa: F401
from tests.lab.programs import need, need_newest_openssh
from tests.lab.ssh import ssh, write_config
from tests.lab.sshd import Sshd, make_key, public
from tests.lab.target import Target, exchange
from tests.lab.waiting import PATIENCE, until
from tests.sidecar.namespaces import need_namespaces
from tunnelkit.ssh import pace

ENTRIES = 24
CONNECTION = "Connection from 127"


@pytest.fixture
def strict(make_sshd):
    """The newest sshd, with its default defences."""
    return make_sshd("MaxStartups 10:30:100", "PerSourcePenalties yes", program=need_newest_openssh("sshd"))


def entries(server, count=ENTRIES, **changes):
    entry = {"gateway": server.address, "targets": ["0:db:1"], **server.settings, **changes}
    return {f"entry{number}": entry for number in range(count)}


def test_up_starts_every_entry_and_none_is_dropped(strict, write_file):  # noqa: F811
    write_file(**entries(strict))
    with command.Running("up", "--json") as running:
        assert len({running.ready()["name"] for _ in range(ENTRIES)}) == ENTRIES
    assert (strict.count(CONNECTION), strict.count("drop connection")) == (ENTRIES, 0)


@pytest.mark.parametrize("flags", [[], ["--detach"]], ids=["foreground", "detached"])
@pytest.mark.parametrize("wrong", ["key", "known_hosts"])
def test_up_fails_once_for_entries_that_share_a_mistake(strict, write_file, cli, home, wrong, flags):  # noqa: F811
    mistake = make_key(home / "wrong") if wrong == "key" else home / "empty"
    mistake.touch()
    write_file(**entries(strict, **{wrong: str(mistake)}))
    done = cli("up", *flags)
    assert done.returncode == (12 if wrong == "key" else 11)
    assert done.stderr.count("rejected the login" if wrong == "key" else "is unknown") == ENTRIES
    assert strict.count(CONNECTION) <= 2
    assert ssh("-F", write_config(home, strict), "box", "true").returncode == 0


def test_detached_entries_whose_key_is_revoked_fail_once_and_return_together(strict, make_link, write_file, cli, home):  # noqa: F811
    link, key = make_link(strict), home / "key"
    key.write_bytes(strict.key.read_bytes())
    key.chmod(0o600)
    write_file(**entries(strict, 5, gateway=link.address, key=str(key)))
    assert cli("up", "--detach").returncode == 0
    strict.authorized_keys.write_text(public(make_key(home / "next")))
    link.cut()
    until(lambda: all("rejected the login" in cli("logs", f"entry{number}").stdout for number in range(5)))
    assert link.accepted - 5 <= 2
    (home / "next").replace(key)
    until(lambda: all(each["ready"] for each in json.loads(cli("status", "--json").stdout)))
    assert strict.count("drop connection") == 0


def test_threads_share_a_rejection_and_a_mended_key_gets_in(strict, home):
    key = make_key(home / "new")
    start = partial(tunnelkit.start, strict.address, **strict.settings | {"key": key})
    with ThreadPoolExecutor(12) as threads:
        outcomes = [threads.submit(start) for _ in range(12)]
    assert all(isinstance(each.exception(), tunnelkit.AuthError) for each in outcomes)
    assert strict.count(CONNECTION) <= 2
    strict.authorized_keys.write_text(public(key))
    start().close()


async def test_tunnels_take_turns_at_a_jump_host_too(make_sshd, sshd, home):
    jump = make_sshd(f"MaxStartups {pace.MAX_AT_ONCE + 2}")
    settings = sshd.settings | {"ssh_config": write_config(home, jump), "jump": "box"}
    settings["known_hosts"] = [sshd.known_hosts, jump.known_hosts]
    async with contextlib.AsyncExitStack() as stack:
        await asyncio.gather(*(stack.enter_async_context(tunnelkit.open(sshd.address, **settings)) for _ in range(16)))
    assert jump.count("drop connection") == 0


def test_a_connection_that_max_startups_drops_is_tried_again(make_sshd):
    server = make_sshd("MaxStartups 1")
    with ThreadPoolExecutor() as threads:
        with socket.create_connection(("127.0.0.1", server.port)) as other_client:
            assert other_client.recv(4) == b"SSH-"
            starting = threads.submit(tunnelkit.start, server.address, **server.settings)
            until(lambda: server.count("drop connection"))
        starting.result().close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_not_held_up_by_its_parents_dials(sshd, link, monkeypatch):
    monkeypatch.setattr(pace, "_HEAD_START", 1000)
    link.freeze()
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(tunnelkit.start, link.address, **sshd.settings)
        until(lambda: link.accepted)
        with pace._lock:  # noqa: SLF001
            child = os.fork()
        if not child:
            try:
                tunnelkit.start(link.address, **sshd.settings).close()
                os._exit(0)
            finally:
                os._exit(1)
        until(lambda: link.accepted == 2)
        link.restore()
        starting.result().close()
    assert os.waitpid(child, 0)[1] == 0


async def test_a_blocked_event_loop_does_not_keep_its_turn(sshd, link, monkeypatch):
    monkeypatch.setattr(pace, "_HEAD_START", 0.2)
    link.freeze()
    async with contextlib.AsyncExitStack() as stack:
        first = asyncio.create_task(stack.enter_async_context(tunnelkit.open(link.address, **sshd.settings)))
        await asyncio.to_thread(until, lambda: link.accepted)
        link.restore()
        tunnelkit.start(link.address, **sshd.settings).close()
        await first


def test_a_dial_without_a_route_is_not_counted(tmp_path):
    in_own_network("no_route", tmp_path)


def test_a_waiting_client_is_served_after_a_restart_behind_ufw_limit(tmp_path):
    in_own_network("restart_behind_ufw_limit", tmp_path)


def test_detached_entries_return_after_a_restart_behind_ufw_limit(tmp_path):
    in_own_network("restart_under_detached_entries", tmp_path)


def in_own_network(scenario, folder):
    need_namespaces()
    program = f"import {__name__} as tests; tests.ip('link set lo up'); tests.{scenario}({str(folder)!r})"
    words = [need("unshare"), "--net", sys.executable, "-c", program]
    need("iptables")
    done = subprocess.run(words, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stderr


def ip(line):
    subprocess.run([need("ip"), *line.split()], check=True)


def limit_as_ufw_does(port):
    new = f"-A INPUT -p tcp --dport {port} -m conntrack --ctstate NEW -m recent"
    for rule in (f"{new} --set", f"{new} --update --seconds 30 --hitcount 6 -j REJECT"):
        subprocess.run([need("iptables"), *rule.split()], check=True)


def restart_behind_ufw_limit(folder):
    with Sshd(folder) as server, Target() as echo, ThreadPoolExecutor() as threads:
        limit_as_ufw_does(server.port)
        with command.Running("open", server.address, echo.address, *server.flags, "--json") as running:
            port = running.ready()["forwards"][0]["port"]
            server.stop()
            running.wait_for_log("was lost")
            client = threads.submit(exchange, port)
            time.sleep(4)
            server.start()
            assert client.result() == b"ping"
        # The firewall has refused nothing so far, and does refuse a burst: so the rules were in force.
        assert " 0 REJECT" in subprocess.check_output([need("iptables"), "-nvL"], text=True)
        with pytest.raises(ConnectionRefusedError):
            for _ in range(6):
                socket.create_connection(("127.0.0.1", server.port)).close()


def restart_under_detached_entries(folder):
    with Sshd(folder) as server:
        table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in entries(server)["entry0"].items())
        Path("tunnelkit.toml").write_text(f"[tunnels.a]\n{table}[tunnels.b]\n{table}")
        assert command.tunnelkit("up", "--detach").returncode == 0
        limit_as_ufw_does(server.port)
        server.stop()
        time.sleep(2)  # Processes that dialled by themselves would have used four of the five connections by now.
        server.start()
        until(lambda: server.count("Accepted publickey") == 4, timeout=2 * PATIENCE)  # A slow restart costs 30 s.
        assert " 0 REJECT" in subprocess.check_output([need("iptables"), "-nvL"], text=True)


def no_route(folder):
    pace.WAITS = (1000.0,)
    ip("address add 192.0.2.1/32 dev lo")
    with Sshd(folder, host="192.0.2.1") as server:
        ip("address delete 192.0.2.1/32 dev lo")
        with pytest.raises(tunnelkit.GatewayError, match="unreachable"):
            tunnelkit.start(server.address, **server.settings)
        ip("address add 192.0.2.1/32 dev lo")
        tunnelkit.start(server.address, **server.settings).close()

        # A real failure is paced, until the network changes.
        server.stop()
        with pytest.raises(tunnelkit.GatewayError, match="refused"):
            tunnelkit.start(server.address, **server.settings)
        server.start()
        ip("address add 192.0.2.2/32 dev lo")
        ip("route replace local 192.0.2.1 dev lo table local src 192.0.2.2")
        tunnelkit.start(server.address, **server.settings).close()
