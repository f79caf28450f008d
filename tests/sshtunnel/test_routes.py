"""ssh_config, proxies and compression."""

import shlex
import socket
import threading

import paramiko
import pytest

from tests.lab.programs import need
from tests.lab.sshd import public
from tests.lab.target import exchange
from tests.lab.waiting import free_port, until
from tests.sshtunnel.steps import ours_only, works, write_config
from tunnelkit.sshtunnel import BaseSSHTunnelForwarderError

BY_ALIAS = {"ssh_address_or_host": "jumpbox", "ssh_username": None, "ssh_pkey": None}


def alias(sshd):
    return ["Host jumpbox", "HostName 127.0.0.1", f"Port {sshd.port}", f"User {sshd.user}", f"IdentityFile {sshd.key}"]


def proxy_command(sshd):
    """A command that reaches the server through itself."""
    options = ["-F", "none", "-i", sshd.key, "-o", f"UserKnownHostsFile={sshd.known_hosts}", "-o", "BatchMode=yes"]
    words = [need("ssh"), *options, "-p", sshd.port, "-W", f"127.0.0.1:{sshd.port}", "127.0.0.1"]
    return shlex.join(map(str, words))


@pytest.fixture
def closed():
    """A gateway address that only a proxy makes usable."""
    return ("127.0.0.1", free_port())


def test_an_alias_in_the_usual_file_or_another(make, sshd, home):
    path = write_config(home, *alias(sshd))
    assert works(make(**BY_ALIAS))
    assert works(make(ssh_config_file=str(path.rename(home / "other")), **BY_ALIAS))


@pytest.mark.parametrize("file", [None, "", "/no/such/file"])
def test_no_ssh_config(make, home, file):
    write_config(home, "ProxyCommand false")
    assert works(make(ssh_config_file=file))


def test_arguments_win_and_what_sshtunnel_ignores_is_harmless(make, home):
    port = free_port()
    lines = ["User nobody-at-all", f"Port {free_port()}", "IdentityFile /no/such/key", "NoSuchKeyword yes"]
    lines += ["VerifyHostKeyDNS yes", "Tunnel yes", f"LocalForward {port} 127.0.0.1:{port}"]
    write_config(home, *lines, "PubkeyAuthentication no").chmod(0o666)
    with make(), socket.socket() as client:
        assert client.connect_ex(("127.0.0.1", port)) != 0


def test_a_proxy_command_in_ssh_config(make, sshd, home, closed):
    write_config(home, f"ProxyCommand {proxy_command(sshd)}")
    assert works(make(ssh_address_or_host=closed))


def test_a_proxy_command_object(make, sshd, closed):
    proxy = paramiko.ProxyCommand(proxy_command(sshd))
    before = set(threading.enumerate())
    with proxy.process:
        assert works(make(ssh_address_or_host=closed, ssh_proxy=proxy))
        until(lambda: set(threading.enumerate()) <= before)  # paramiko's thread signals the process as it ends


def test_a_proxy_address(make, sshd, closed):
    assert works(make(ssh_address_or_host=closed, ssh_proxy=("127.0.0.1", sshd.port)))
    assert works(make(ssh_address_or_host=closed, ssh_proxy=f"127.0.0.1:{sshd.port}"))
    assert works(make(ssh_proxy=closed, ssh_proxy_enabled=False))


def test_a_socket_as_proxy(make):
    with socket.socket() as proxy:
        assert works(make(ssh_proxy=proxy))
        until(lambda: proxy.fileno() == -1)


def test_a_paramiko_channel_as_proxy(make, sshd, closed):
    with paramiko.Transport(("127.0.0.1", sshd.port)) as jump:
        jump.connect(username=sshd.user, pkey=paramiko.Ed25519Key.from_private_key_file(str(sshd.key)))
        channel = jump.open_channel("direct-tcpip", ("127.0.0.1", sshd.port), ("127.0.0.1", 0))
        assert works(make(ssh_address_or_host=closed, ssh_proxy=channel))


@ours_only
def test_behind_a_proxy_the_host_key_is_recorded_for_the_gateway(make, sshd, home, closed):
    assert works(make(ssh_address_or_host=closed, ssh_proxy=("127.0.0.1", sshd.port)))
    assert (home / ".ssh" / "known_hosts").read_text() == f"[127.0.0.1]:{closed[1]} {public(sshd.host_key)}\n"


def test_a_tunnel_through_a_tunnel(make, sshd):
    with make(remote_bind_address=("127.0.0.1", sshd.port)) as outer:
        assert works(make(ssh_address_or_host=outer.local_bind_address))


def test_compression(make, make_sshd):
    server = make_sshd("LogLevel DEBUG")
    login = {"ssh_address_or_host": ("127.0.0.1", server.port), "ssh_pkey": str(server.key)}
    assert works(make(**login))
    assert not server.count("compression: zlib")
    assert works(make(compression=True, **login))
    assert server.count("compression: zlib")


@ours_only
def test_a_key_behind_another_forwarders_port_is_recorded_for_its_own_host(make, make_sshd, home):
    port, first, second = free_port(), make_sshd(), make_sshd()

    def reach(server):
        with make(remote_bind_address=("localhost", server.port), local_bind_address=("127.0.0.1", port)):
            with make(ssh_address_or_host=("localhost", port), ssh_pkey=str(server.key)) as inner:
                return exchange(inner.local_bind_port) == b"ping"

    assert reach(first) and reach(second) and reach(first)
    recorded = (home / ".ssh/known_hosts").read_text()
    assert f"[127.0.0.1]:{first.port} " in recorded and f":{port} " not in recorded
    first.host_key = second.host_key
    first.restart()
    with pytest.raises(BaseSSHTunnelForwarderError, match="has changed"):
        reach(first)
