import asyncio
import socket

import pytest

import tunnelkit
from tests.lab.target import dial, exchange
from tests.lab.waiting import eventually, free_port, until


def test_it_comes_back_after_a_cut_link_on_the_port_that_the_gateway_first_picked(sshd, link, echo):
    with tunnelkit.open(link.address, reverse=echo.address, **sshd.settings) as tunnel:
        port = tunnel.port
        assert exchange(port) == b"ping"
        link.cut()
        until(lambda: (status := tunnel.status()).reconnects and status.ready)
        assert tunnel.status().forwards[0].port == port
        assert exchange(port) == b"ping"


def test_it_is_retried_and_unready_while_the_old_session_holds_the_port(sshd, link, echo):
    port = free_port()
    with tunnelkit.open(link.address, f"here={echo.address}", reverse=f"{port}:{echo.address}", **sshd.settings) as t:
        old_ends = [end for end in link.ends if not end.accepted]
        link.abandon()
        until(lambda: f"will not listen on port {port}" in (t.status().reason or ""))
        assert (t.status().state, t.status().ready) == ("up", False)
        assert exchange(t["here"].port) == b"ping"
        link.call(old_ends[0].transport.abort)
        until(lambda: t.status().ready)
        assert exchange(port) == b"ping"
        assert t.status().reconnects == 1


def test_a_port_that_is_taken_at_the_start_is_an_error(sshd, echo):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(tunnelkit.ListenError, match="in use"):
        tunnelkit.start(sshd.address, reverse=f"127.0.0.1:{taken.getsockname()[1]}:{echo.address}", **sshd.settings)


def test_sockets_on_both_ends(sshd, make_target, home):
    target = make_target(path=home / "here.sock")
    with tunnelkit.open(sshd.address, reverse=f"{home}/there.sock:{target.address}", **sshd.settings) as tunnel:
        assert exchange(tunnel.address) == b"ping"


def test_added_and_removed_live(sshd, echo):
    with tunnelkit.open(sshd.address, **sshd.settings) as tunnel:
        forward = tunnel.forward(f"{free_port()}:localhost:{echo.port}", kind="reverse")
        assert exchange(forward.address) == b"ping"
        forward.close()
        with pytest.raises(ConnectionRefusedError):
            dial(forward.address)
        assert tunnel.status().ready and not tunnel.forwards


async def test_its_port_is_free_again_after_a_cancelled_add_or_a_close(sshd, link, echo):
    spec = f"{free_port()}:{echo.address}"
    async with tunnelkit.open(link.address, **sshd.settings) as tunnel:
        link.freeze()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tunnel.forward(spec, kind="reverse"), 0.05)
        link.restore()
        await eventually(lambda: len(tunnel._hub.tasks) == 1)
        await tunnel._supervisor.link.ping()
        for _ in range(2):
            await (await tunnel.forward(spec, kind="reverse")).aclose()
