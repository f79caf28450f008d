import contextlib
import errno
import os
import resource
import socket
import stat

import pytest

import tunnelkit
from tests.lab.command import Running
from tests.lab.target import dial, exchange, has_ipv6, is_reset
from tests.lab.waiting import free_port, until
from tunnelkit.forward import binding


def test_several_forwards_are_bound_all_or_none(sshd, echo, home):
    port, logins = free_port(), sshd.count("Accepted")
    targets = [f"{port}:{echo.address}", f"{home}/a.sock:{echo.address}", f"{echo.port}:{echo.address}"]
    with pytest.raises(tunnelkit.ListenError, match=rf"127.0.0.1:{echo.port}: the port is already in use"):
        tunnelkit.start(sshd.address, *targets, **sshd.settings)
    with pytest.raises(ConnectionRefusedError):
        dial(port)
    assert not (home / "a.sock").exists()
    assert sshd.count("Accepted") == logins


def test_a_fixed_port_can_be_taken_again_at_once(sshd, echo):
    opening = tunnelkit.open(sshd.address, f"{free_port()}:{echo.address}", **sshd.settings)
    for _ in range(2):
        with opening as tunnel:
            assert exchange(tunnel.port) == b"ping"


def test_a_stale_socket_is_replaced_and_ours_is_private_and_removed(sshd, echo, home):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(f"{home}/s.sock")
    with tunnelkit.open(sshd.address, f"~/s.sock:{echo.address}", **sshd.settings) as tunnel:
        assert tunnel.address == f"{home}/s.sock"
        assert stat.S_IMODE(os.stat(tunnel.address).st_mode) == 0o600
        assert exchange(tunnel.address) == b"ping"
        assert tunnel.status().forwards[0].port is None
        with pytest.raises(tunnelkit.SettingsError, match="unix socket"):
            _ = tunnel.port
    assert not (home / "s.sock").exists()


def test_a_live_socket_or_another_file_is_refused_and_left_alone(sshd, make_target, home):
    live = make_target(path=home / "live.sock")
    (home / "notes").write_text("keep")
    for name, why in [("live.sock", "in use by a running program"), ("notes", "not a socket"), ("x" * 120, "long")]:
        with pytest.raises(tunnelkit.ListenError, match=why):
            tunnelkit.start(sshd.address, f"{home}/{name}:db:1", **sshd.settings)
    assert exchange(live.address) == b"ping"
    assert (home / "notes").read_text() == "keep"


@pytest.mark.skipif(not has_ipv6(), reason="there is no IPv6 loopback")
def test_localhost_binds_both_families_on_one_port(sshd, echo):
    with tunnelkit.open(sshd.address, f"localhost:0:{echo.address}", "six=[::1]:0:db:1", **sshd.settings) as tunnel:
        port = tunnel[f"port{echo.port}"].port
        assert exchange(f"127.0.0.1:{port}") == exchange(f"[::1]:{port}") == b"ping"
        assert tunnel["six"].url == f"http://[::1]:{tunnel['six'].port}"


def test_localhost_does_without_a_missing_family(sshd, echo, monkeypatch):
    def without_ipv6(host, port, bind=binding.tcp_socket):
        if ":" in host:
            raise OSError(errno.EAFNOSUPPORT, "not supported")
        return bind(host, port)

    monkeypatch.setattr(binding, "tcp_socket", without_ipv6)
    with tunnelkit.open(sshd.address, echo.address, bind="localhost", **sshd.settings) as tunnel:
        assert exchange(tunnel.address) == b"ping"


def test_a_bind_beyond_loopback_warns_and_allow_limits_it(sshd, echo, caplog):
    with tunnelkit.open(sshd.address, f"0.0.0.0:0:{echo.address}", allow="127.0.0.2", **sshd.settings) as tunnel:
        assert tunnel.host == "127.0.0.1"
        assert "beyond loopback" in caplog.text
        assert is_reset(tunnel.address)
        with socket.create_connection((tunnel.host, tunnel.port), 30, ("127.0.0.2", 0)) as allowed:
            allowed.sendall(b"a")
            assert allowed.recv(1) == b"a"
        assert tunnel.status().errors == {"not_allowed": 1}


def test_clients_beyond_max_connections_wait_their_turn(sshd, echo):
    with tunnelkit.open(sshd.address, echo.address, max_connections=2, **sshd.settings) as tunnel:
        with dial(tunnel.port) as first, dial(tunnel.port) as second, dial(tunnel.port) as third:
            for sock in (third, second, first):
                sock.sendall(b"a")
            assert first.recv(1) == second.recv(1) == b"a"
            assert tunnel.status().connections_total == 2
            first.close()
            assert third.recv(1) == b"a"


def test_accept_pauses_and_resumes_when_descriptors_run_out(sshd, link, echo):
    with Running("open", link.address, echo.address, "--json", *sshd.flags) as process:
        port = process.ready()["forwards"][0]["port"]
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (48, 48))
        clients = [dial(port) for _ in range(100)]
        process.wait_for_log("Too many open files")
        until(lambda: echo.open > 10)
        link.cut()  # the descriptors that this frees must go to the new link first
        served = 0
        for client in clients:
            with client, contextlib.suppress(ConnectionResetError):
                client.sendall(b"a")
                served += client.recv(1) == b"a"
        assert served >= 100 - 48
        assert exchange(port) == b"ping"


def test_clients_that_arrive_in_an_outage_leave_descriptors_for_the_next_link(sshd, link, echo, stack):
    process = stack.enter_context(Running("open", link.address, echo.address, "--json", *sshd.flags))
    port = process.ready()["forwards"][0]["port"]
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (256, 256))
    link.take_down()
    process.wait_for_log("Reconnecting")
    clients = [stack.enter_context(dial(port)) for _ in range(300)]
    process.wait_for_log("They wait")
    link.restore()
    for client in clients:
        with client:
            client.sendall(b"a")
            assert client.recv(1) == b"a"
    assert "Check the path" not in process.log and "just now" not in process.log
