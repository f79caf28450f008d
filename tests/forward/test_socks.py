import asyncio
import contextlib
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunnelkit
from tests.lab.programs import need
from tests.lab.target import dial, is_reset, read_all, web
from tests.lab.waiting import free_port
from tunnelkit.forward import handshake, socks
from tunnelkit.model.addresses import Endpoint, is_host

HELLO = b"\5\1\0"


def request(host, port, command=1):
    return HELLO + bytes([5, command, 0, 3, len(host)]) + host + port.to_bytes(2)


def parse(data):
    """The target, and what was left unread."""

    async def read(size):
        nonlocal data
        if len(data) < size:
            raise EOFError
        taken, data = data[:size], data[size:]
        return taken

    async def write(reply):
        pass

    return asyncio.run(socks.read_request(read, write)).target, data


@pytest.mark.parametrize("scheme", ["socks5h", "socks4a", "socks4"])
def test_curl_goes_through(sshd, make_target, scheme):
    port = make_target(web).port
    with tunnelkit.open(sshd.address, socks="0", **sshd.settings) as tunnel:
        command = [need("curl"), "-sS", "--noproxy", "", "--proxy", f"{scheme}://{tunnel.address}"]
        command.append(f"http://{'127.0.0.1' if scheme == 'socks4' else 'localhost'}:{port}/")
        assert subprocess.run(command, capture_output=True, timeout=30).stdout == b"hello"


def test_each_failure_has_its_own_reply(make_sshd, make_link):
    closed = free_port()
    sshd = make_sshd(f"PermitOpen localhost:{closed}")
    link = make_link(sshd)
    with tunnelkit.open(link.address, socks=0, hold=0.1, **sshd.settings) as tunnel:

        def reply(data):
            with dial(tunnel.address) as sock:
                sock.sendall(data)
                return read_all(sock)

        assert reply(request(b"localhost", closed))[2:4] == b"\5\5"
        assert reply(request(b"localhost", closed + 1))[2:4] == b"\5\2"
        assert reply(request(b"localhost", closed, command=2))[2:4] == b"\5\7"
        assert reply(request(b"bad\nname", 80))[2:4] == b"\5\4"
        assert reply(b"\5\1\2") == b"\5\xff"
        assert reply(b"\4\1" + closed.to_bytes(2) + b"\x7f\0\0\1\0")[:2] == b"\0\x5b"
        link.take_down()
        assert reply(request(b"localhost", closed))[2:4] == b"\5\3"


def test_a_client_that_never_finishes_its_handshake_is_dropped(sshd, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT", 0.05)
    with tunnelkit.open(sshd.address, socks=0, **sshd.settings) as tunnel:
        assert is_reset(tunnel.address)


@given(st.text("abc019-", max_size=60).map("h".__add__), st.integers(1, 65535), st.binary(max_size=20))
def test_a_request_is_read_exactly(host, port, early):
    assert parse(request(host.encode(), port) + early) == (Endpoint(host, port), early)


@given(st.binary(max_size=255).filter(lambda user: 0 not in user), st.integers(1, 65535), st.binary(max_size=20))
def test_a_version_4_request_is_read_exactly(user, port, early):
    start = b"\4\1" + port.to_bytes(2)
    assert parse(start + b"\x0a\0\0\5" + user + b"\0" + early) == (Endpoint("10.0.0.5", port), early)
    assert parse(start + b"\0\0\0\1" + user + b"\0db\0" + early) == (Endpoint("db", port), early)


def test_a_version_4_name_has_a_limit():
    with pytest.raises(socks.BadRequest, match="longer"):
        parse(b"\4\1\0\1\0\0\0\1" + b"a" * 300)


@given(st.sampled_from([b"", HELLO, HELLO + b"\5\1\0", b"\4\1\0\1\0\0\0\1\0"]), st.binary(max_size=40))
def test_any_bytes_give_a_sound_target_or_a_refusal(start, rest):
    with contextlib.suppress(socks.BadRequest, EOFError):
        target, _ = parse(start + rest)
        assert is_host(target.host) and 0 < target.port < 65536


@pytest.mark.parametrize(("kind", "address", "host"), [(1, b"\x0a\0\0\5", "10.0.0.5"), (4, bytes(15) + b"\1", "::1")])
def test_ip_addresses(kind, address, host):
    assert parse(HELLO + bytes([5, 1, 0, kind]) + address + b"\0\x50")[0] == Endpoint(host, 80)
