"""A reverse forward's port that something else on the gateway holds, through the command."""

import json
import socket

import pytest

from tests.lab.command import Running, tunnelkit
from tests.lab.named import own_folder  # noqa: F401
from tests.lab.target import dial, exchange, has_ipv6
from tests.lab.waiting import free_port, until


def status(name="t"):
    return json.loads(tunnelkit("status", name, "--json").stdout)


def opened(server, gateway, *flags):
    return Running("open", gateway, "--json", *server.flags, *flags)


def test_at_the_start_it_is_retried_like_a_dial(sshd, echo):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)) as holder:
        assert tunnelkit("open", sshd.address, *sshd.flags, "-R", f"{port}:{echo.address}").returncode == 13
        with opened(sshd, sshd.address, "-R", f"{port}:{echo.address}", "--connect-retries", "forever") as process:
            process.wait_for_log("Trying again")
            holder.close()
            process.ready()
            assert exchange(port) == b"ping"


@pytest.mark.skipif(not has_ipv6(), reason="needs ::1")
def test_a_forward_has_its_port_on_both_loopback_addresses(sshd, echo):
    with opened(sshd, sshd.address, "-R", f"0:{echo.address}") as process:
        port = process.ready()["forwards"][0]["port"]
        assert exchange(f"127.0.0.1:{port}") == exchange(f"[::1]:{port}") == b"ping"


def test_with_resume_a_tunnel_ends_its_own_lost_session_and_no_other(make_sshd, make_link, echo):
    server = make_sshd()
    link, port, other_port = make_link(server), free_port(), free_port()
    with (
        opened(server, link.address, "--resume", "--name", "t", "-R", f"{port}:{echo.address}") as process,
        opened(server, server.address, "--resume", "-R", f"{other_port}:{echo.address}") as other,
    ):
        process.ready(), other.ready()
        with dial(other_port) as bystander:
            link.abandon()  # sshd keeps the session, as it does when the client's address has changed.
            until(lambda: (now := status())["reconnects"] and now["ready"])
            assert exchange(port) == b"ping"
            bystander.sendall(b"a")
            assert bystander.recv(1) == b"a"


def test_without_resume_the_log_says_what_holds_it(sshd, link, echo):
    with opened(sshd, link.address, "-R", f"{free_port()}:{echo.address}") as process:
        process.ready()
        link.abandon()
        process.wait_for_log("ClientAliveInterval")
        assert "lost session" in (log := " ".join(process.log.split())) and "`resume`" in log


def test_adding_one_during_an_outage_does_not_hold_up_another_add(sshd, link, echo):
    with opened(sshd, link.address, echo.address, "--name", "t") as process:
        process.ready()
        link.take_down()
        until(lambda: not status()["ready"])
        with Running("add", "t", "-R", f"back={free_port()}:{echo.address}") as waiting:
            assert tunnelkit("add", "t", f"db={echo.address}").returncode == 0 and waiting.poll() is None
            link.restore()
            assert waiting.wait() == 0
        assert {"back", "db"} < {forward["name"] for forward in status()["forwards"]}
