"""Listeners, checks, starting and stopping."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import paramiko
import pytest

from tests.lab.target import deaf, dial, endless
from tests.lab.waiting import PATIENCE, free_port, until
from tests.sshtunnel.steps import echoes, ours_only, reaches_echo, works

SHORT_TIMEOUT = 1.0
"""For TUNNEL_TIMEOUT. The real package waits it out for each target that is up."""


def several(*remote_ports):
    return {
        "remote_bind_address": None,
        "remote_bind_addresses": [("127.0.0.1", port) for port in remote_ports],
        "local_bind_address": None,
        "local_bind_addresses": [("127.0.0.1",) for _ in remote_ports],
    }


def refuses(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) != 0


def test_a_life(package, make, echo):
    forwarder = make(set_keepalive=0)
    forwarder.stop()
    assert forwarder.start() is None
    port = forwarder.local_bind_port
    local = ("127.0.0.1", port)
    forwarder.start()
    assert (forwarder.is_active, forwarder.is_alive) == (True, True)
    assert (forwarder.local_bind_host, forwarder.local_bind_address) == ("127.0.0.1", local)
    assert (forwarder.local_bind_hosts, forwarder.local_bind_ports) == (["127.0.0.1"], [port])
    assert forwarder.tunnel_bindings == {("127.0.0.1", echo.port): local}
    assert forwarder.tunnel_is_up == {local: True}
    assert echo.total == 0
    assert reaches_echo(port)

    forwarder.close()
    forwarder.stop()
    assert (forwarder.is_active, forwarder.is_alive, forwarder.tunnel_is_up) == (False, False, {})
    assert refuses(port)
    with pytest.raises(package.BaseSSHTunnelForwarderError):
        _ = forwarder.local_bind_ports


def test_restart_with_a_fixed_port_and_a_name(make):
    port = free_port()
    with make(local_bind_address=("localhost", port)) as forwarder:
        forwarder.start()
        forwarder.restart()
        assert forwarder.local_bind_address == ("127.0.0.1", port)
        assert reaches_echo(port)
    assert refuses(port)


def test_several_tunnels_and_a_unix_socket(package, make, echo, home):
    path = home / "db.sock"
    changes = several(echo.port, echo.port) | {"local_bind_addresses": [str(path), ("127.0.0.1",)]}
    with make(**changes) as forwarder:
        [port] = forwarder.local_bind_ports
        assert forwarder.local_bind_addresses == [str(path), ("127.0.0.1", port)]
        assert reaches_echo(path)
        assert reaches_echo(port)
        with pytest.raises(package.BaseSSHTunnelForwarderError, match="local_bind_ports"):
            _ = forwarder.local_bind_port
    assert not path.exists()


@ours_only
@pytest.mark.parametrize(("local", "host"), [(None, "127.0.0.1"), (("", 0), "127.0.0.1"), (("0.0.0.0", 0), "0.0.0.0")])
def test_listeners_are_on_loopback_unless_an_address_is_given(make, local, host):
    with make(local_bind_address=local) as forwarder, socket.socket() as client:
        assert forwarder.local_bind_host == host
        reached = client.connect_ex(("127.0.0.2", forwarder.local_bind_port)) == 0
        assert reached == (host == "0.0.0.0")


def test_a_taken_port_fails_only_its_own_tunnel(package, make, echo, caplog):
    taken = ("127.0.0.1", echo.port)
    assert works(make(**several(echo.port, echo.port) | {"local_bind_addresses": [taken, ("127.0.0.1", 0)]}))
    assert str(echo.port) in caplog.text
    with pytest.raises(package.HandlerSSHTunnelForwarderError):
        make(local_bind_address=taken).start()


def test_no_gateway_and_mute_exceptions(package, make, caplog):
    nowhere = {"ssh_address_or_host": ("127.0.0.1", free_port())}
    muted = make(mute_exceptions=True, **nowhere)
    muted.start()
    assert (muted.is_active, muted.is_alive) == (False, False)
    assert "ERROR" in caplog.text

    with pytest.warns(DeprecationWarning):
        insisting = make(mute_exceptions=True, raise_exception_if_any_forwarder_have_a_problem=True, **nowhere)
    for forwarder in (make(**nowhere), insisting):
        with pytest.raises(package.BaseSSHTunnelForwarderError) as raised:
            forwarder.start()
        assert raised.type is package.BaseSSHTunnelForwarderError


def test_check_tunnels(package, make, echo, monkeypatch, caplog):
    monkeypatch.setattr(package, "TUNNEL_TIMEOUT", SHORT_TIMEOUT)
    monkeypatch.setattr(package, "SSH_TIMEOUT", 0.2)
    dead = free_port()
    with make(**several(echo.port, dead)) as forwarder:
        up, down = forwarder.local_bind_addresses
        assert forwarder.tunnel_is_up == {up: True, down: True}
        forwarder.check_tunnels()
        assert forwarder.tunnel_is_up == {up: True, down: False}
        assert forwarder.tunnel_bindings == {("127.0.0.1", echo.port): up}
        assert not forwarder.local_is_up(5432)
        until(lambda: any(r.name == forwarder.logger.name and str(dead) in r.getMessage() for r in caplog.records))


def test_a_checkup_at_the_start(package, make):
    forwarder = make(remote_bind_address=("127.0.0.1", free_port()))
    with forwarder:
        assert not forwarder.local_is_up(forwarder.local_bind_address)
    forwarder.skip_tunnel_checkup = False
    with pytest.raises(package.HandlerSSHTunnelForwarderError):
        forwarder.start()


@ours_only
def test_checking_a_silent_target_and_a_unix_socket(package, make, make_target, home, monkeypatch):
    monkeypatch.setattr(package, "TUNNEL_TIMEOUT", SHORT_TIMEOUT)
    paths = [str(home / "silent.sock"), str(home / "dead.sock")]
    with make(**several(make_target(deaf).port, free_port()) | {"local_bind_addresses": paths}) as forwarder:
        forwarder.check_tunnels()
        assert forwarder.tunnel_is_up == {paths[0]: True, paths[1]: False}


@pytest.mark.parametrize(("daemon", "force"), [(True, False), (True, True), (False, True)])
def test_stopping_cuts_open_connections(make, daemon, force):
    forwarder = make()
    forwarder.daemon_forward_servers = daemon
    forwarder.start()
    with dial(forwarder.local_bind_port) as client:
        assert echoes(client)
        forwarder.stop(force=force)
        assert not forwarder.is_active


@ours_only
def test_force_does_not_wait_for_a_download(make, make_target):
    forwarder = make(remote_bind_address=("127.0.0.1", make_target(endless).port))
    forwarder.daemon_forward_servers = False
    forwarder.start()
    with dial(forwarder.local_bind_port) as client, ThreadPoolExecutor() as pool:
        assert client.recv(1)
        stopping = pool.submit(forwarder.stop, force=True)
        with pytest.raises(ConnectionResetError):
            while client.recv(65536):
                pass
        stopping.result(PATIENCE)


@ours_only
@pytest.mark.parametrize("ending", ["stop", "muted", "another error"])
def test_an_upload_that_stopping_cuts_off_is_an_error(package, make, link, monkeypatch, caplog, ending):
    monkeypatch.setenv("TUNNELKIT_DRAIN", "0.1")
    expected = {
        "stop": pytest.raises(package.HandlerSSHTunnelForwarderError, match="not delivered"),
        "muted": contextlib.nullcontext(),
        "another error": pytest.raises(KeyError),
    }
    forwarder = make(ssh_address_or_host=("127.0.0.1", link.port), mute_exceptions=ending == "muted")
    with expected[ending], forwarder, dial(port := forwarder.local_bind_port) as client:
        assert echoes(client)
        link.freeze()
        client.sendall(b"the rest")
        client.shutdown(socket.SHUT_WR)
        if ending == "another error":
            raise KeyError
    assert "not delivered" in caplog.text and refuses(port)


def test_an_upload_is_delivered_when_a_program_exits_without_stopping(arguments, make_target):
    received = []

    async def count(reader, writer):
        await asyncio.sleep(0.5)
        received.append(len(await reader.read()))

    arguments["remote_bind_address"] = ("127.0.0.1", make_target(count).port)
    program = f"""
import socket
from tunnelkit.sshtunnel import SSHTunnelForwarder
forwarder = SSHTunnelForwarder(**{arguments!r})
forwarder.start()
with socket.create_connection(forwarder.local_bind_address) as client:
    client.sendall(bytes(4_000_000))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    until(lambda: received)
    assert received == [4_000_000]


def test_without_daemon_threads_the_process_is_held_and_stop_waits(make):
    def holders():
        return {thread for thread in threading.enumerate() if not thread.daemon}

    before = holders()
    forwarder = make()
    forwarder.daemon_forward_servers = False
    forwarder.start()
    assert holders() > before
    port = forwarder.local_bind_port
    with ThreadPoolExecutor() as pool:
        with dial(port) as client:
            assert echoes(client)
            stopping = pool.submit(forwarder.stop)
            until(lambda: refuses(port))
            assert echoes(client)
            assert not stopping.done()
        stopping.result(PATIENCE)
    until(lambda: holders() == before)


def test_not_threaded_serves_one_client_at_a_time(make, echo):
    with make(threaded=False) as forwarder:
        with dial(forwarder.local_bind_port) as first, dial(forwarder.local_bind_port) as second:
            second.sendall(b"next")
            assert echoes(first)
            assert echoes(first)
            assert echo.total == 1
            first.close()
            assert second.recv(4) == b"next"


@ours_only
def test_not_threaded_with_several_tunnels_warns(make, echo):
    with pytest.warns(RuntimeWarning, match="threaded"):
        make(threaded=False, **several(echo.port, echo.port))


def test_a_subclass(package, arguments):
    calls = []

    class Mine(package.SSHTunnelForwarder):
        skip_tunnel_checkup = True

        def __init__(self):
            super().__init__(**arguments)

        def start(self):
            calls.append("start")
            super().start()

        def stop(self, force=False):
            calls.append(("stop", force))
            super().stop(force)

    assert works(Mine())
    assert calls == ["start", ("stop", True)]


def test_a_lost_link_is_noticed_and_restart_mends_it(make, link):
    with make(ssh_address_or_host=("127.0.0.1", link.port)) as forwarder:
        link.take_down()
        until(lambda: not forwarder.is_active)
        assert forwarder.is_alive
        link.restore()
        forwarder.restart()
        assert reaches_echo(forwarder.local_bind_port)


@ours_only
def test_a_lost_link_comes_back_on_the_same_port(make, link, sshd):
    key = paramiko.Ed25519Key.from_private_key_file(str(sshd.key))
    with make(ssh_address_or_host=("127.0.0.1", link.port), ssh_pkey=key) as forwarder:
        port = forwarder.local_bind_port
        link.take_down()
        until(lambda: not forwarder.is_active)
        assert forwarder.local_bind_port == port
        assert not forwarder.local_is_up(forwarder.local_bind_address)
        link.restore()
        assert reaches_echo(port)
