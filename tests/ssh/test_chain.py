"""Jump hosts and ProxyCommand."""

import os
import shlex
import sys

import pytest

import tunnelkit
from tests.lab.command import Running
from tests.lab.engine import started
from tests.lab.keys import fingerprint
from tests.lab.processes import state
from tests.lab.sshd import make_key, public
from tests.lab.target import deaf, exchange
from tests.lab.waiting import free_port, until
from tunnelkit import AuthError, GatewayError, SettingsError, Tunnel, UnknownHostKeyError
from tunnelkit.control.local import LocalHandle

NAMES = ("first", "second", "gateway")
RELAY = """
import os, socket, sys, threading
sock = socket.create_connection((sys.argv[1], int(sys.argv[2])))
def up():
    while data := os.read(0, 65536):
        sock.sendall(data)
threading.Thread(target=up, daemon=True).start()
while data := sock.recv(65536):
    os.write(1, data)
"""


@pytest.fixture
def chain(make_sshd, home):
    """Three servers, each with its own host key and user key, in ~/config as NAMES."""
    servers = [make_sshd() for _ in NAMES]
    (home / "hosts").write_text("".join(f"[127.0.0.1]:{s.port} {public(s.host_key)}\n" for s in servers))
    (home / "config").write_text(
        "".join(f"Host {n}\n Port {s.port}\n IdentityFile {s.key}\n" for n, s in zip(NAMES, servers, strict=True))
        + "Host gateway\n ProxyJump first,second\n"
        + f"Host *\n HostName 127.0.0.1\n UserKnownHostsFile {home}/hosts\n"
    )
    return servers


@pytest.fixture
def relay(home):
    (home / "relay.py").write_text(RELAY)
    return f"{shlex.quote(sys.executable)} -S {home}/relay.py %h %p"


def test_two_jumps_forward_and_reconnect_after_any_hop_restarts(chain, home, echo):
    with tunnelkit.open("gateway", echo.address, ssh_config=home / "config") as tunnel:
        assert exchange(tunnel.port) == b"ping"
        for done, server in enumerate(chain):
            server.restart()
            until(lambda done=done: tunnel.status().reconnects > done)
            assert exchange(tunnel.port) == b"ping"
    assert all(server.count("Accepted publickey") >= 4 for server in chain)
    assert not any(server.count("Failed publickey") for server in chain)


@pytest.mark.parametrize("hop", range(3), ids=NAMES)
def test_a_changed_key_at_any_hop_ends_the_command_with_11(chain, home, echo, hop):
    with Running("open", "gateway", echo.address, "-F", home / "config", "--json") as command:
        command.ready()
        chain[hop].host_key = make_key(home / "impostor")
        chain[hop].restart()
        assert command.wait(30) == 11
        assert f"({NAMES[hop]}) has changed" in command.log
    assert chain[hop].count("Accepted publickey") == 1


def test_our_keys_pins_and_policy_reach_every_hop(chain, home):
    first, _, gateway = chain
    settings = {"jump": f"ssh://{first.address}", "key": [first.key, gateway.key], "ssh_config": "none"}
    pins = [fingerprint(gateway.host_key), f"127.0.0.1:{first.port}={fingerprint(first.host_key)}"]
    with pytest.raises(UnknownHostKeyError, match="jump host"):  # a bare pin is the gateway's alone
        tunnelkit.start(gateway.address, host_key=pins[0], **settings)
    with pytest.raises(SettingsError, match="matches no hop"):
        tunnelkit.start(gateway.address, host_key=f"typo={pins[0]}", **settings)
    tunnelkit.start(gateway.address, host_key=pins, **settings).close()
    tunnelkit.start(gateway.address, host_key_policy="accept-new", **settings).close()
    assert len((home / ".ssh/known_hosts").read_text().splitlines()) == 2


async def test_the_gateways_password_never_goes_to_a_jump_host(make_quiz, connect):
    jump, gateway = make_quiz("pw"), make_quiz("pw")
    with pytest.raises(AuthError, match="jump host"):
        await connect(gateway, jump=jump.address, password="pw", host_key=None, host_key_policy="accept-new")
    assert jump.heard == []


async def test_a_failure_names_its_hop_and_cause(sshd, make_sshd, connect, make_target):
    closed, silent = f"127.0.0.1:{free_port()}", make_target(deaf).address
    strict = make_sshd("AllowTcpForwarding no")
    for server, gateway, settings, message in [
        (sshd, closed, {}, f"gateway {closed} refused"),
        (sshd, None, {"jump": closed}, f"jump host {closed} refused"),
        (sshd, closed, {"jump": sshd.address}, f"cannot reach gateway {closed}"),
        (strict, None, {"jump": strict.address}, "AllowTcpForwarding"),
        (sshd, silent, {"connect_timeout": 0.2}, r"timed out after 0\.2 s"),
        (sshd, None, {"ssh_option": "HostKeyAlgorithms=rsa-sha2-512"}, "HostKeyAlgorithms"),
        (sshd, None, {"ssh_option": "AddressFamily=inet6"}, "Cannot resolve"),
    ]:
        with pytest.raises(GatewayError, match=message):
            await connect(server, gateway, **settings)


async def test_a_circle_of_jumps_is_an_error(sshd, connect, home):
    (home / "config").write_text("HostName 127.0.0.1\nHost a\n ProxyJump b\nHost b\n ProxyJump a\n")
    with pytest.raises(SettingsError, match="circle"):
        await connect(sshd, "a", ssh_config=home / "config")


def test_local_forward_is_used_only_without_a_target(sshd, echo):
    settings = sshd.settings | {"ssh_option": f"LocalForward=0 {echo.address}"}
    with tunnelkit.open(sshd.address, **settings) as tunnel:
        assert exchange(tunnel.port) == b"ping"
    with tunnelkit.open(sshd.address, f"mine={echo.address}", **settings) as tunnel:
        assert [forward.name for forward in tunnel.status().forwards] == ["mine"]


async def test_algorithms_and_compression_are_honoured(sshd):
    options = ["Ciphers=unheard-of,aes256-ctr", "MACs=hmac-sha2-512", "Compression=yes"]
    async with started(sshd.address, ssh_option=options, **sshd.settings) as engine:
        assert (await Tunnel(LocalHandle(engine)).remote("cat", input="text")).stdout == b"text"
        chosen = map(engine.pool.links[0].connection.get_extra_info, ("send_cipher", "send_mac", "send_compression"))
        assert list(chosen) == ["aes256-ctr", "hmac-sha2-512", "zlib@openssh.com"]


def test_a_proxy_command_has_a_shell_may_chatter_and_is_reaped(sshd, link, echo, relay, home, monkeypatch):
    monkeypatch.setenv("TUNNELKIT_PASSWORD", "marker")
    command = f"echo chatter >&2; sleep 600 & echo $$ $! $TUNNELKIT_PASSWORD >>{home}/pids; A=1 {relay} 2>/dev/null"
    with tunnelkit.open(link.address, echo.address, ssh_option=f"ProxyCommand={command}", **sshd.settings) as tunnel:
        assert exchange(tunnel.port) == b"ping"
        os.kill(int((home / "pids").read_text().split()[1]), 9)  # as in ssh, it would keep the stream open
        link.cut()
        until(lambda: tunnel.status().reconnects)
        assert exchange(tunnel.port) == b"ping"
    pids = (home / "pids").read_text().split()
    assert len(pids) == 4 and not any(os.path.exists(f"/proc/{shell}") for shell in pids[::2])
    until(lambda: not any(map(state, pids)))


async def test_a_proxy_command_may_lead_to_a_jump_host(sshd, connect, relay, home):
    (home / "config").write_text(f"Host jump\n HostName 127.0.0.1\n Port {sshd.port}\n ProxyCommand exec {relay}\n")
    assert await connect(sshd, jump="jump", ssh_config=home / "config")


async def test_a_failing_proxy_commands_words_are_in_the_error(sshd, connect, home, monkeypatch):
    with pytest.raises(GatewayError, match=r"said: token expired"):
        await connect(sshd, ssh_option="ProxyCommand=echo token expired >&2; exit 3")
    with pytest.raises(GatewayError, match="timed out"):
        await connect(sshd, ssh_option="ProxyCommand=trap '' TERM; sleep 600", connect_timeout=0.2)
    monkeypatch.setenv("SHELL", str(home / "no-shell"))
    with pytest.raises(GatewayError, match="Check SHELL"):
        await connect(sshd, ssh_option="ProxyCommand=true")


@pytest.mark.parametrize("name", ["$(id)", "a;b", "a`id`", "-oX", "a b", "a'b", "a\nb"])
async def test_a_name_with_shell_characters_never_reaches_a_proxy_command(sshd, connect, home, name):
    option = f"ProxyCommand=touch {home}/ran; : %r %h"
    for gateway, settings in ((name, {}), ("127.0.0.1", {"user": name})):
        with pytest.raises(SettingsError):
            await connect(sshd, gateway, ssh_option=option, **settings)
    assert not (home / "ran").exists()
