"""These fail when a release of asyncssh moves a private attribute that we use."""

import ast
import contextlib
import inspect
import re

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
from tunnelkit.ssh import asyncssh_compat


async def test_a_window_that_is_taken_over_is_refilled_by_grant_alone(sshd, make_target):
    async with started(sshd.address, window_budget=0, **sshd.settings) as tunnel:
        await tunnel.connect(parse_target(make_target(endless).address))
        (link,), (channel,) = tunnel.pool.links, tunnel.opener.channels
        assert channel.window.grant
        for expected in (channel.first_window, channel.first_window + 1000):
            await eventually(lambda: tunnel.status().bytes_received >= expected)  # noqa: B023
            await link.ping()
            assert tunnel.status().bytes_received == expected
            asyncssh_compat.grant(channel.ssh, 1000) if expected == channel.first_window else None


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


def test_every_private_name_that_we_use_is_still_asyncsshs():
    """Setting an attribute that has moved raises nothing, so each is looked for in asyncssh's own source."""
    ours = ast.parse(inspect.getsource(asyncssh_compat))
    owners = ("connection", "channel", "handler", "self")
    names = {
        node.attr
        for node in ast.walk(ours)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in owners
    }
    theirs = "".join(inspect.getsource(module) for module in (asyncssh.connection, asyncssh.channel, asyncssh.packet))
    assert {"_init_recv_window", "log_sent_packet", "_global_request_waiters"} <= names
    assert [name for name in names if not re.search(rf"(self\.|def ){name}\b", theirs)] == []


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        (Connection.send_packet, "pkttype args handler"),
        (Connection._make_global_request, "request args"),
        (Connection.validate_server_host_key, "key_data sig"),
        (Connection._bind_agent, "agent"),
        (asyncssh.SSHClientChannel.send_packet, "pkttype args"),
        (asyncssh.SSHClientChannel._send_request, "request args want_reply"),
    ],
)
def test_the_methods_that_we_call_or_wrap_keep_their_parameters(method, parameters):
    assert list(inspect.signature(method).parameters) == ["self", *parameters.split()]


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
