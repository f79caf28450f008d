import asyncio
import socket

import pytest

import tunnelkit
from tests.lab.command import Running
from tests.lab.engine import started
from tests.lab.target import dial, exchange, is_listening
from tests.lab.waiting import eventually, free_port, until
from tunnelkit.model.addresses import parse_forward


def test_it_comes_back_after_a_cut_link_on_the_port_that_the_gateway_first_picked(sshd, link, echo):
    with tunnelkit.open(link.address, reverse=f"127.0.0.1:0:{echo.address}", **sshd.settings) as tunnel:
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


@pytest.mark.parametrize("turns", [None, *range(8)])
async def test_its_port_is_free_again_however_late_an_add_is_cancelled(sshd, link, echo, turns):
    """`turns` of the loop after the gateway's answer has been read; or, with None, before it."""
    port = free_port()
    spec = parse_forward(f"{port}:{echo.address}", "reverse")
    async with started(link.address, **sshd.settings) as engine:
        (ssh,) = engine.pool.links
        await ssh.ping()
        link.freeze()
        adding, heard = asyncio.create_task(engine.add(spec)), ssh.wire.received
        await eventually(lambda: any(end.queued for end in list(link.ends)))
        if turns is None:
            adding.cancel()
        link.restore()
        while ssh.wire.received == heard:
            await asyncio.sleep(0)
        for _ in range(turns or 0):
            await asyncio.sleep(0)
        adding.cancel()
        await asyncio.wait([adding])
        if not adding.cancelled():
            await engine.remove(*adding.result())
        assert engine.status().forwards == []
        await ssh.ping()  # Requests are answered in order, so the gateway has listened by now.
        await eventually(lambda: not is_listening(port))
        await engine.remove(*await engine.add(spec))


def test_the_limit_holds_for_clients_that_come_at_once_and_each_that_is_dropped_is_counted(sshd, link, echo, stack):
    settings = sshd.settings | {"reverse": f"back={free_port()}:{echo.address}", "max_connections": 2}
    tunnel = stack.enter_context(tunnelkit.open(link.address, **settings))
    link.freeze()
    for _ in range(40):
        stack.enter_context(dial(tunnel.port))
    link.restore()
    until(lambda: tunnel.status().errors == {"limit": 38} and echo.open == 2)
    assert (tunnel.status().connections, echo.total) == (2, 2)
    tunnel["back"].close()
    assert tunnel.status().errors == {"limit": 38, "closed": 2}


@pytest.mark.parametrize("flag", ["-R", "--"], ids=["reverse", "local"])
def test_a_port_on_every_address_is_printed_as_asked_for_and_warns(sshd, echo, flag):
    port = free_port()
    arguments = ("open", sshd.address, *sshd.flags, flag, f"0.0.0.0:{port}:{echo.address}")
    with Running(*arguments) as process:
        assert f" 0.0.0.0:{port} " in process.stdout.readline()
        assert f"on 0.0.0.0:{port}, open to anyone" in " ".join(process.log.split())
    until(lambda: not is_listening(port))
    with Running(*arguments[:2], "--json", *arguments[2:]) as process:
        (forward,) = process.ready()["forwards"]
        assert (forward["host"], forward["listen"]) == ("127.0.0.1", f"0.0.0.0:{port}")
        assert exchange(forward["address"]) == b"ping"
