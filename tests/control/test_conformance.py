"""What every kind of `TunnelHandle` must do alike."""

import asyncio
import hashlib
import os
import socket

import anyio
import pytest

from tests.lab.engine import started
from tests.lab.target import deaf, dial, exchange, is_listening
from tests.lab.waiting import PATIENCE, eventually, free_port
from tunnelkit import GatewayError, RemoteResult, SettingsError, TargetError, TunnelError, UndeliveredError
from tunnelkit.config.sources import make_plan
from tunnelkit.control import host
from tunnelkit.control.client import SocketHandle
from tunnelkit.control.local import LocalHandle
from tunnelkit.control.peer import Peer
from tunnelkit.control.worker import WorkerHandle
from tunnelkit.model.addresses import parse_forward, parse_target
from tunnelkit.named.acquire import acquire
from tunnelkit.named.request import Need, Request
from tunnelkit.relay.remote import RemoteStream

DATA = os.urandom(3 << 20)


@pytest.fixture(params=["on this loop", "in a worker", "behind a control socket"])
async def handle(request, sshd, link, echo, background):
    settings = {"drain": 0, "hold": 1}
    if request.param == "behind a control socket":
        await background(gateway=link.address, **settings)
        async with acquire(Request("@db"), Need.LINK) as handle:
            yield handle
    else:
        kind = LocalHandle if request.param == "on this loop" else WorkerHandle
        plan = make_plan(link.address, [f"db={echo.address}"], sshd.settings | settings)
        async with await kind.open(plan, None, None) as handle:
            yield handle


async def received(stream):
    return b"".join([chunk async for chunk in stream])


async def test_forwards_come_and_go(handle, echo):
    async def names():
        return [each.name for each in (await handle.status()).forwards]

    assert await handle.wait_ready() and [spec.name for spec in handle.plan.forwards] == ["db"]
    with pytest.raises(SettingsError):
        await handle.add([parse_forward(f"good={echo.address}"), parse_forward("db=a:1")])
    first, second = await handle.add([parse_forward(f"{name}={echo.address}") for name in "ab"])
    assert (await asyncio.to_thread(exchange, first.port), await names()) == (b"ping", ["db", "a", "b"])
    await handle.remove(["a", "unheard_of"])
    assert (is_listening(first.port), await names()) == (False, ["db", "b"])

    waiting = asyncio.create_task(handle.wait())
    await asyncio.sleep(0)
    await handle.close()
    await handle.close()
    await waiting
    assert ((await handle.status()).state, is_listening(second.port)) == ("closed", False)
    with pytest.raises(GatewayError, match="closed"):
        await handle.connect(parse_target(echo.address))


async def test_streams_half_close_both_ways_and_are_counted(handle, make_target):
    async def digest(reader, writer):
        writer.write(hashlib.sha256(await reader.read()).digest())

    async def speaks_first(reader, writer):
        writer.write(DATA)
        writer.write_eof()
        heard.append(await reader.read())

    heard, latest = [], handle.follow_status()
    async with await handle.connect(parse_target(make_target(digest).address)) as stream:
        await stream.send(DATA)
        await stream.send_eof()
        assert await received(stream) == hashlib.sha256(DATA).digest()
    await eventually(lambda: (latest().connections, latest().connections_total, latest().bytes_sent) == (0, 1, 3 << 20))
    async with await handle.connect(parse_target(make_target(speaks_first).address)) as stream:
        assert await received(stream) == DATA
        await stream.send(b"last words")
    await handle.close()
    await eventually(lambda: heard == [b"last words"])


async def test_a_refusal_is_raised_and_noted(handle, echo):
    nowhere = parse_target(f"127.0.0.1:{free_port()}")
    await handle.probe(parse_target(echo.address))
    for attempt in (handle.probe, handle.connect):
        with pytest.raises(TargetError) as caught:
            await attempt(nowhere)
        assert caught.value.reason == "refused"
    assert "refused" in await handle.note_for("mine")


async def test_a_connected_socket_is_carried_to_its_target(handle, echo):
    with socket.create_server(("127.0.0.1", 0)) as server, dial(server.getsockname()[1]) as client:
        await handle.carry_and_wait(server.accept()[0], parse_target(echo.address))
        client.sendall(b"ping")
        assert await asyncio.to_thread(client.recv, 4) == b"ping"
        with dial(server.getsockname()[1]), pytest.raises(TargetError, match="refused"):
            await handle.carry_and_wait(server.accept()[0], parse_target(f"127.0.0.1:{free_port()}"))


async def test_remote_commands(handle):
    assert await handle.remote("cat; echo err >&2; exit 3", DATA, 4 << 20) == RemoteResult(3, DATA, b"err\n")
    with pytest.raises(SettingsError, match="max_output"):
        await handle.remote("yes", b"", 1000)
    async with await handle.open_remote(["printf", "%s", "a  b"], RemoteStream) as command:
        assert (await received(command), await command.wait()) == (b"a  b", 0)


async def test_a_cut_is_no_end_and_an_outage_is_told(handle, link, echo):
    stream, command = await handle.connect(parse_target(echo.address)), await handle.open_remote("cat", RemoteStream)
    link.take_down()
    for call in (stream.receive, command.wait):
        with pytest.raises(GatewayError, match="cut short") as caught:
            await call()
        assert isinstance(caught.value, anyio.BrokenResourceError)
    with pytest.raises(GatewayError, match="not ready"):
        await handle.wait_ready()


async def test_closing_tells_of_an_upload_that_is_not_delivered(handle, make_target):
    stream = await handle.connect(parse_target(make_target(deaf).address))
    with anyio.move_on_after(0.5):
        await stream.send(bytes(64 << 20))
    await stream.aclose()
    with pytest.raises(UndeliveredError):
        await handle.close()
    assert (await handle.status()).state == "closed"


async def test_a_borrower_gets_only_so_many_streams_at_once(sshd, echo, monkeypatch):
    monkeypatch.setattr(host, "MAX_STREAMS", 3)
    target = parse_target(echo.address)
    async with started(sshd.address, **sshd.settings) as engine:
        ours, theirs = socket.socketpair()
        peer = Peer(theirs, lambda name, arguments: lender.answer(name, arguments))
        lender = host.Host(engine, peer)
        async with SocketHandle(Peer(ours), engine.plan, engine.status()) as handle:
            command = await handle.open_remote("cat", RemoteStream)
            outcomes = await asyncio.gather(*(handle.connect(target) for _ in range(4)), return_exceptions=True)
            assert ["at most 3 streams" in str(each) for each in outcomes] == [False, False, True, True]
            await eventually(lambda: echo.total == 2)
            await command.aclose()
            with anyio.fail_after(PATIENCE):  # Its place is free once the tunnel has read its EOF.
                while isinstance(
                    (await asyncio.gather(handle.connect(target), return_exceptions=True))[0], TunnelError
                ):
                    await asyncio.sleep(0.01)
        await peer.wait_closed()
