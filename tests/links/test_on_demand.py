"""Tunnels that dial for their first client, wait for ever for their first link, or run under systemd."""

import socket

import pytest

import tunnelkit
from tests.lab import command
from tests.lab.keys import fingerprint
from tests.lab.named import own_folder, write_file  # noqa: F401
from tests.lab.probe import get
from tests.lab.ssh import write_config
from tests.lab.target import dial, exchange, is_reset
from tests.lab.waiting import PATIENCE, free_port, until
from tunnelkit.ssh.ssh_config import network


def test_it_starts_offline_and_serves_twice_with_a_hang_up_between(make_sshd, echo):
    server, events = make_sshd(), []
    server.stop()
    settings = server.settings | {"on_demand": True, "idle_timeout": 0.3, "check": True, "on_event": events.append}
    with tunnelkit.open(server.address, echo.address, **settings) as tunnel:
        assert (tunnel.status().state, tunnel.status().ready, tunnel.status().links) == ("idle", True, [])
        server.start()
        for count in (1, 2):
            assert exchange(tunnel.port) == b"ping"
            until(lambda: tunnel.status().state == "idle" and server.count("Disconnected from user") == count)  # noqa: B023
        assert (server.count("Accepted publickey"), tunnel.status().reconnects) == (2, 0)
    assert [event.kind for event in events] == ["idle", *["connecting", "up", "idle"] * 2, "closed"]


def test_an_open_connection_keeps_the_link_and_a_lost_link_is_not_dialled_for_nobody(sshd, link, echo):
    with tunnelkit.open(link.address, echo.address, on_demand=True, idle_timeout=0.05, **sshd.settings) as tunnel:
        with dial(tunnel.port) as client:
            for _ in range(3):
                client.sendall(b"a")
                assert client.recv(1) == b"a" and tunnel.remote("sleep 0.1").exit_status == 0
            link.cut()
            until(lambda: tunnel.status().state == "idle")
        assert link.accepted == 1 and exchange(tunnel.port) == b"ping"


def test_a_client_that_comes_offline_is_reset_after_hold_and_the_tunnel_is_idle_again(sshd, link, echo):
    link.take_down()
    with tunnelkit.open(link.address, echo.address, on_demand=True, hold=1, **sshd.settings) as tunnel:
        assert is_reset(tunnel.port)
        until(lambda: tunnel.status().state == "idle")
        link.restore()
        assert exchange(tunnel.port) == b"ping" and tunnel.status().errors == {"no_link": 1}


def test_ssh_config_is_read_again_for_each_dial(sshd, echo, home):
    config = write_config(home, sshd, f"Match exec 'test ! -e {home}/office'", f"Port {free_port()}", "Host box")
    with tunnelkit.open("box", echo.address, ssh_config=config, on_demand=True) as tunnel:
        (home / "office").touch()
        assert exchange(tunnel.port) == b"ping"


def test_a_name_that_must_be_canonicalised_may_be_unknown_at_the_start_but_not_at_a_dial(sshd, echo, home, monkeypatch):
    known_names = {}
    monkeypatch.setattr(network, "look_up", lambda name, family: known_names.get(name))
    (home / "config").write_text(
        "CanonicalizeHostname yes\nCanonicalDomains corp.test\nCanonicalizeFallbackLocal no\nHostName localhost\n"
        f"CanonicalizePermittedCNAMEs *\nPort {sshd.port}\nUser {sshd.user}\n"
    )
    settings = sshd.settings | {"ssh_config": home / "config", "host_key": fingerprint(sshd.host_key)}
    with pytest.raises(tunnelkit.GatewayError, match="CanonicalizeFallbackLocal"):
        tunnelkit.start("box", echo.address, **settings)
    with tunnelkit.open("box", echo.address, on_demand=True, hold=2, **settings) as tunnel:
        assert is_reset(tunnel.port)  # The bare name would have led to the server, but it is not allowed.
        until(lambda: tunnel.status().state == "idle")
        known_names["localhost.corp.test."] = "127.0.0.1"
        assert exchange(tunnel.port) == b"ping"


def test_a_reverse_forward_is_an_error(sshd):
    with pytest.raises(tunnelkit.SettingsError, match="on_demand cannot go with a reverse"):
        tunnelkit.start(sshd.address, reverse="0:localhost:1", on_demand=True, **sshd.settings)
    with tunnelkit.open(sshd.address, on_demand=True, **sshd.settings) as tunnel:
        with pytest.raises(tunnelkit.SettingsError, match="on_demand"):
            tunnel.forward("0:localhost:1", kind="reverse")
        assert tunnel.forward("localhost:1").port and tunnel.status().state == "idle"


def test_an_idle_tunnel_is_ready_and_can_be_borrowed(sshd, echo):
    port = free_port()
    flags = [*sshd.flags, "--on-demand", "--health", port, "--json", "--name", "db"]
    with command.Running("open", sshd.address, f"db={echo.address}", *flags) as running:
        assert running.ready()["state"] == "idle" and get(port)[0] == 200
        assert command.tunnelkit("run", "--name", "db", "--", "true").returncode == 0


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_is_told_once_every_tunnel_is_ready(sshd, link, echo, write_file, home, stack, abstract):  # noqa: F811
    manager = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(f"\0{home}" if abstract else f"{home}/notify")
    link.take_down()
    write_file(now={"targets": [echo.address]}, late={"gateway": link.address, "connect_retries": "forever"})
    with command.Running(
        "up", "--json", env={"NOTIFY_SOCKET": f"@{home}" if abstract else f"{home}/notify"}
    ) as running:
        assert running.ready()["name"] == "now"
        running.wait_for_log("Trying again soon")
        with pytest.raises(BlockingIOError):
            manager.recv(100, socket.MSG_DONTWAIT)
        link.restore()
        manager.settimeout(PATIENCE)
        assert manager.recv(100) == b"READY=1"
