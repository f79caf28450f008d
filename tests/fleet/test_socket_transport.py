import asyncio
import contextlib

import pytest

import tunnelkit
from tests.lab.agent import Agent
from tests.lab.fleet import install_fleetctl
from tests.lab.waiting import eventually
from tests.lab.web import read_request
from tunnelkit import GatewayError, TargetError
from tunnelkit.fleet import Fleet

NO_SOCKETS = "AllowStreamLocalForwarding no"
WWW = "[Service]\nExecStart=/bin/www\n"


@pytest.fixture
def gateway(make_sshd, make_link, home):
    """A tunnel to a server that forbids agent forwarding. The PATH there has only what is in HOME/bin."""

    @contextlib.asynccontextmanager
    async def open_with(*options, fleetctl=True, **settings):
        (home / "bin").mkdir()
        if fleetctl:
            install_fleetctl(home / "bin")
        server = make_sshd(
            "AllowAgentForwarding no", f"SetEnv HOME={home} PATH={home}/bin", "LogLevel DEBUG1", *options
        )
        link = make_link(server)
        async with tunnelkit.open(link.address, **server.settings, **settings) as tunnel:
            yield tunnel, server, link

    return open_with


@pytest.mark.parametrize("options", [[], [NO_SOCKETS, "MaxSessions 1"]], ids=["socket", "fd-forward"])
async def test_20_parallel_and_200_sequential_calls(gateway, fleet_socket, fake, options):
    async with gateway(*options) as (tunnel, server, _), Fleet(tunnel, f"unix://{fleet_socket.address}") as fleet:
        applied = await asyncio.gather(*(fleet.apply(f"u{n}.service", WWW) for n in range(20)))
        assert [each.action for each in applied] == ["created"] * 20
        for n in range(200):
            assert (await fleet.unit(f"u{n % 20}.service")).text == WWW
    assert len(fake.writes) == 20
    assert bool(server.count("Starting session")) == bool(options)
    assert fleet_socket.total <= 20


async def test_the_agent_is_not_asked_for_even_if_the_tunnel_forwards_it(gateway, fleet_socket, stack, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", stack.enter_context(Agent()).path)
    async with gateway(NO_SOCKETS, forward_agent=True) as (tunnel, server, _):
        async with Fleet(tunnel, fleet_socket.address) as fleet:
            assert await fleet.machines()
        assert server.count("auth-agent-req") == 0
        await tunnel.remote("true")
        assert server.count("auth-agent-req") > 0


async def test_an_idle_session_does_not_starve_another_user_of_the_tunnel(gateway, fleet_socket):
    async with gateway(NO_SOCKETS, "MaxSessions 1") as (tunnel, _, _), Fleet(tunnel, fleet_socket.address) as fleet:
        await fleet.machines()
        assert (await tunnel.remote("echo hi")).stdout == b"hi\n"
        assert await fleet.machines()


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "Failed dialing.*fleet is running"), ({"fleetctl": False}, "not found.*Put fleetctl on the gateway's PATH")],
    ids=["no socket", "no fleetctl"],
)
async def test_when_both_ways_fail_both_causes_are_given(gateway, home, options, message):
    async with gateway(**options) as (tunnel, _, _), Fleet(tunnel, f"{home}/none") as fleet:
        with pytest.raises(TargetError, match=f"(?s)refused to open the socket.*{message}") as caught:
            await fleet.destroy("www.service")
    assert "unknown" not in str(caught.value)


async def test_a_forced_command_is_suspected_when_the_reply_is_not_http(gateway, fleet_socket):
    async with gateway(NO_SOCKETS, "ForceCommand echo no; echo") as (tunnel, _, _):
        async with Fleet(tunnel, fleet_socket.address) as fleet:
            with pytest.raises(TargetError, match=r"(?s)AllowStreamLocalForwarding.*forced command"):
                await fleet.machines()


async def test_over_the_command_a_cut_read_is_repeated_and_a_cut_write_is_not(gateway, fake, make_target, home):
    swallowed = []

    async def serve(reader, writer):
        if len(swallowed) in (0, 2):
            swallowed.append((await read_request(reader))[0])
            await reader.read()
        else:
            swallowed.append(None)
            await fake.serve(reader, writer)

    target = make_target(serve, home / "s")
    async with gateway(NO_SOCKETS) as (tunnel, _, link):
        async with Fleet(tunnel, target.address) as fleet:
            reading = asyncio.create_task(fleet.machines())
            await eventually(lambda: swallowed)
            link.cut()
            assert await reading
        async with Fleet(tunnel, target.address) as fleet:
            writing = asyncio.create_task(fleet.destroy("www.service"))
            await eventually(lambda: len(swallowed) == 3)
            link.cut()
            with pytest.raises(GatewayError, match="outcome is unknown"):
                await writing
    assert swallowed == ["GET", None, "DELETE"]


async def test_a_crash_while_closing_an_idle_session_reaches_the_caller(gateway, fleet_socket, monkeypatch):
    monkeypatch.setattr("tunnelkit.fleet.socket_transport.SocketTransport._close_when_idle", lambda _: 1 / 0)
    async with gateway(NO_SOCKETS) as (tunnel, _, _):
        with pytest.raises(tunnelkit.TunnelError, match="ZeroDivisionError"):
            async with Fleet(tunnel, fleet_socket.address) as fleet:
                await fleet.machines()
