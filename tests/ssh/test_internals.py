"""These fail when a release of asyncssh moves a private attribute that we use."""

import asyncio

import pytest
from asyncssh import SSHClientConnection as Connection

import tunnelkit
from tests.lab.target import endless
from tests.lab.waiting import eventually
from tunnelkit.forward.window import FLOOR
from tunnelkit.ssh import internals


async def test_a_window_that_is_taken_over_is_refilled_by_grant_alone(sshd, make_target):
    async with tunnelkit.open(sshd.address, window_budget=0, **sshd.settings) as tunnel:
        link, stream = tunnel._supervisor.link, await tunnel.connect(make_target(endless).address)
        assert internals.can_ping(link.connection) and stream._channel._own_window
        for expected in (FLOOR, FLOOR + 1000):
            await eventually(lambda: tunnel.status().bytes_received >= expected)  # noqa: B023
            await link.ping()
            assert tunnel.status().bytes_received == expected
            internals.grant(stream._channel.ssh, 1000) if expected == FLOOR else None


@pytest.mark.parametrize(("cipher", "packets"), [("aes128-gcm@openssh.com", 1), ("aes128-cbc", 2)])
async def test_the_empty_packet_is_kept_only_for_cbc(make_sshd, echo, cipher, packets):
    sshd = make_sshd("Ciphers +aes128-cbc")
    options = {"ssh_option": "Ciphers aes128-cbc"} if "cbc" in cipher else {}
    async with tunnelkit.open(sshd.address, **sshd.settings, **options) as tunnel:
        connection, stream = tunnel._supervisor.link.connection, await tunnel.connect(echo.address)
        assert connection.get_extra_info("send_cipher") == cipher
        before = connection._send_seq
        await stream.send(b"a")
        assert connection._send_seq - before == packets
        assert isinstance(stream._channel.ssh.logger, internals._SilentLogger)


async def test_without_any_of_it_the_tunnel_still_works_and_notices_a_frozen_link(sshd, link, make_target, monkeypatch):
    async def eight_mib(reader, writer):
        writer.write(bytes(8 << 20))

    monkeypatch.setattr(internals, "_has", lambda *_: False)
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
