"""These fail when a release of asyncssh moves a private attribute that we use."""

import asyncio
import contextlib

import asyncssh
import pytest
from asyncssh import SSHClientConnection as Connection

import tunnelkit
from tests.lab.engine import started
from tests.lab.keys import fingerprint
from tests.lab.sshd import make_key
from tests.lab.target import endless
from tests.lab.waiting import eventually
from tunnelkit.model.addresses import parse_target
from tunnelkit.relay.budget import FLOOR
from tunnelkit.ssh import asyncssh_compat


async def test_a_window_that_is_taken_over_is_refilled_by_grant_alone(sshd, make_target):
    async with started(sshd.address, window_budget=0, **sshd.settings) as tunnel:
        await tunnel.connect(parse_target(make_target(endless).address))
        (link,), (channel,) = tunnel.pool.links, tunnel.opener.channels
        assert asyncssh_compat.can_ping(link.connection) and channel.window.grant
        for expected in (FLOOR, FLOOR + 1000):
            await eventually(lambda: tunnel.status().bytes_received >= expected)  # noqa: B023
            await link.ping()
            assert tunnel.status().bytes_received == expected
            asyncssh_compat.grant(channel.ssh, 1000) if expected == FLOOR else None


@pytest.mark.parametrize(("cipher", "packets"), [("aes128-gcm@openssh.com", 1), ("aes128-cbc", 2)])
async def test_the_empty_packet_is_kept_only_for_cbc(make_sshd, echo, cipher, packets):
    sshd = make_sshd("Ciphers +aes128-cbc")
    options = {"ssh_option": "Ciphers aes128-cbc"} if "cbc" in cipher else {}
    async with started(sshd.address, **sshd.settings, **options) as tunnel:
        connection, stream = tunnel.pool.links[0].connection, await tunnel.connect(parse_target(echo.address))
        assert connection.get_extra_info("send_cipher") == cipher
        before = connection._send_seq
        await stream.send(b"a")
        assert connection._send_seq - before == packets
        assert isinstance(next(iter(tunnel.opener.channels)).ssh.logger, asyncssh_compat.SilentLogger)


async def test_without_any_of_it_the_tunnel_still_works_and_notices_a_frozen_link(sshd, link, make_target, monkeypatch):
    async def eight_mib(reader, writer):
        writer.write(bytes(8 << 20))

    monkeypatch.setattr(asyncssh_compat, "has", lambda *_: False)
    async with tunnelkit.open(link.address, make_target(eight_mib).address, keepalive=0.3, **sshd.settings) as tunnel:
        reader, writer = await asyncio.open_connection(tunnel.host, tunnel.port)
        assert len(await reader.read()) == 8 << 20
        writer.close()
        async with await tunnel.connect(tunnel.status().forwards[0].target) as stream:
            assert sum([len(chunk) async for chunk in stream]) == 8 << 20
        link.freeze()
        await eventually(lambda: tunnel.status().state == "reconnecting")


async def test_a_method_with_another_signature_is_left_alone(sshd, connect, monkeypatch):
    def validate_server_host_key(self, key_data, sig, new_argument=None, *, plain=Connection.validate_server_host_key):
        assert "validate_server_host_key" not in vars(self)
        return plain(self, key_data, sig)

    monkeypatch.setattr(Connection, "validate_server_host_key", validate_server_host_key)
    assert await connect(sshd)


async def test_an_exception_of_ours_is_not_blamed_on_the_network(sshd, connect, monkeypatch, caplog):
    monkeypatch.setattr(Connection, "validate_server_host_key", lambda self: None)
    with pytest.raises(tunnelkit.TunnelError, match=r"TypeError\. This is a bug in tunnelkit") as caught:
        await connect(sshd, connect_retries=100)
    assert caught.value.exit_code == 1 and "Traceback" in caplog.text


@pytest.mark.parametrize("pinned", ["another key", "the certified key"])
async def test_a_pin_is_checked_when_a_certificate_comes_in_place_of_a_key(make_quiz, home, pinned, monkeypatch):
    authority, key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    (pair,) = asyncssh.load_keypairs([key])
    pair.public_data = authority.generate_host_certificate(key, "host", principals=["127.0.0.1"]).public_data
    quiz = make_quiz("secret", host_key=pair)

    # asyncssh refuses a certificate that was not negotiated. The pin must hold without that.
    def lenient(self, host, address, port, data, algorithm, strict=asyncssh.SSHClientConnection._validate_host_key):
        return strict(self, host, address, port, data, b"ssh-ed25519-cert-v01@openssh.com")

    monkeypatch.setattr(asyncssh.SSHClientConnection, "_validate_host_key", lenient)
    pin = fingerprint(make_key(home / "other")) if pinned == "another key" else key.get_fingerprint()
    trusted = b"@cert-authority * " + authority.export_public_key()
    opening = tunnelkit.open(quiz.address, ssh_config="none", host_key=pin, known_hosts=trusted, password="secret")
    with (
        pytest.raises(tunnelkit.ChangedHostKeyError, match="pinned")
        if pinned == "another key"
        else contextlib.nullcontext()
    ):
        async with opening:
            pass
    assert quiz.heard == ([] if pinned == "another key" else ["secret"])
