import asyncio

import anyio
import anyio.abc
import pytest

import tunnelkit
from tests.lab.engine import started
from tests.lab.target import deaf, endless
from tests.lab.waiting import eventually, free_port
from tunnelkit.model.addresses import parse_target


async def test_a_stream_half_closes_and_ends_cleanly(tunnel, echo):
    async with await tunnel.connect(echo.address) as stream:
        assert isinstance(stream, anyio.abc.ByteStream) and not stream.readable
        await stream.send(b"hello")
        await stream.send_eof()
        await stream.send_eof()
        assert await stream.receive(2) == b"he"
        assert b"".join([chunk async for chunk in stream]) == b"llo"
        with pytest.raises(anyio.ClosedResourceError):
            await stream.send(b"more")
    with pytest.raises(anyio.ClosedResourceError):
        await stream.receive()
    assert (tunnel.status().connections, tunnel.status().connections_total) == (0, 1)


async def test_a_socket_on_the_gateway(tunnel, make_target, home):
    async with await tunnel.connect(make_target(path=home / "t.sock").address) as stream:
        await stream.send(b"a")
        assert await stream.receive() == b"a"
    with pytest.raises(tunnelkit.TargetError, match="may be missing"):
        await tunnel.connect(f"{home}/missing.sock")


async def test_a_dead_link_raises_every_time_and_never_ends_cleanly(tunnel, link, make_target):
    async with await tunnel.connect(make_target(endless).address) as stream:
        await stream.receive()
        link.cut()
        for _ in range(2):
            with pytest.raises(tunnelkit.GatewayError, match="cut short") as caught:
                async for _ in stream:
                    pass
            assert isinstance(caught.value, anyio.BrokenResourceError)
        with pytest.raises(tunnelkit.GatewayError):
            await stream.send(b"a")


@pytest.fixture
async def engine(sshd, link):
    async with started(link.address, **sshd.settings) as engine:
        yield engine


async def test_send_waits_for_a_stalled_target_and_raises_when_the_link_dies(engine, link, make_target):
    async with await engine.connect(parse_target(make_target(deaf).address)) as stream:
        sending, (channel,) = asyncio.create_task(stream.send(bytes(128 << 20))), engine.opener.channels
        await eventually(lambda: channel.unsent)
        assert not sending.done() and engine.status().bytes_sent < 64 << 20
        link.cut()
        with pytest.raises(tunnelkit.GatewayError):
            await sending


async def test_a_slow_reader_holds_no_more_than_its_window(engine, make_target):
    async with await engine.connect(parse_target(make_target(endless).address)) as stream:
        taken, (channel,) = 0, engine.opener.channels
        for _ in range(300):
            taken += len(await stream.receive(1 << 30))
            await asyncio.sleep(0.001)
            assert engine.status().bytes_received - taken <= channel.window.size
    assert (engine.opener.budget.charged, engine.opener.budget.extra_credit) == (0, 0)


async def test_an_idle_pool_leaves_a_new_download_a_whole_first_window(engine, make_target):
    async def long_reply(reader, writer):
        writer.write(bytes(16 << 20))
        await reader.read()

    target, budget = parse_target(make_target(long_reply).address), engine.opener.budget
    for stream in [await engine.connect(target) for _ in range(10)]:
        left = 16 << 20
        while left:
            left -= len(await stream.receive(1 << 30))
    await eventually(lambda: budget.opening_size() == 2 << 20 and budget.charged == 0)
    assert engine.status().connections == 10


async def test_a_cancelled_receive_loses_nothing_and_closing_wakes_a_reader(tunnel, echo):
    stream = await tunnel.connect(echo.address)
    await stream.send(b"kept")
    await eventually(lambda: stream.readable)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await stream.receive()
    assert await stream.receive() == b"kept"
    reading = asyncio.create_task(stream.receive())
    await asyncio.sleep(0)
    with pytest.raises(anyio.BusyResourceError):
        await stream.receive()
    await stream.aclose()
    with pytest.raises(anyio.ClosedResourceError):
        await reading


async def test_a_cancelled_connect_leaves_no_connection_at_the_target(engine, link, echo):
    link.freeze()
    for _ in range(5):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.connect(parse_target(echo.address)), 0.01)
    link.restore()
    await eventually(lambda: echo.total == 5 and echo.open == 0)
    await eventually(lambda: not engine.opener.channels and not engine.pool.links[0].channels)
    assert engine.opener.budget.charged == 0


async def test_what_was_sent_just_before_leaving_arrives(sshd, make_link, make_target):
    got = []

    async def collect(reader, writer):
        got.append(len(await reader.read()))

    target = make_target(collect)
    async with tunnelkit.open(make_link(sshd, delay=0.02).address, **sshd.settings) as tunnel:
        stream = await tunnel.connect(target.address)
        await stream.send(bytes(3 << 20))
    assert await eventually(lambda: got) == [3 << 20]
    with pytest.raises(anyio.ClosedResourceError):
        await stream.receive()
    with pytest.raises(tunnelkit.GatewayError, match="closed"):
        await tunnel.connect(target.address)


async def test_refused_and_malformed_targets(tunnel):
    with pytest.raises(tunnelkit.TargetError, match="refused") as caught:
        await tunnel.connect(f"127.0.0.1:{free_port()}")
    assert caught.value.reason == "refused"
    with pytest.raises(tunnelkit.SettingsError, match="nothing listens"):
        await tunnel.connect("80:web:80")
