"""A real sshd behind a narrow link. What is counted is how many bytes of a transfer an echo has to wait behind."""

import asyncio

import pytest

import tunnelkit
from tests.lab.engine import started
from tests.lab.link import FaultyLink
from tests.lab.target import endless
from tests.lab.waiting import PATIENCE, eventually
from tunnelkit.model.addresses import parse_target

LITTLE = 100_000
"""With fixed windows, at least 256 KiB would be ahead."""


@pytest.mark.parametrize(("way", "resume"), [("down", False), ("down", True), ("up", True)])
async def test_an_echo_comes_to_wait_behind_little_of_a_transfer(sshd, make_target, stack, way, resume):
    arrived = 0

    async def pour(send):
        while True:
            await send(bytes(1 << 16))

    async def count(receive):
        nonlocal arrived
        while data := await receive():
            arrived += len(data)

    async def serve(reader, writer):
        async def send(data):
            writer.write(data)
            await writer.drain()

        await (pour(send) if way == "down" else count(lambda: reader.read(1 << 16)))

    link = stack.enter_context(FaultyLink(sshd.port, delay=0.005, rate=400_000))
    bulk_target, echo_target = make_target(serve), make_target()
    async with (
        asyncio.timeout(PATIENCE),
        tunnelkit.open(f"{sshd.user}@127.0.0.1:{link.port}", **sshd.settings, resume=resume) as tunnel,
        await tunnel.connect(echo_target.address) as echo,
        await tunnel.connect(bulk_target.address) as bulk,
    ):
        transfer = asyncio.create_task(count(bulk.receive) if way == "down" else pour(bulk.send))
        ahead = []
        while len(ahead) < 5 or max(ahead[-5:]) > LITTLE or arrived < 6 * LITTLE:
            before = arrived
            await echo.send(b".")
            assert await echo.receive() == b"."
            ahead.append(arrived - before)
        assert not transfer.done() and link.accepted == 1
        transfer.cancel()
        link.rate = None


async def test_only_a_few_of_many_busy_channels_get_large_packets(sshd, make_target):
    """A new link's windows are small and cost the budget nothing, but a thousand large packets would silence sshd."""
    async with started(sshd.address, **sshd.settings) as tunnel:
        alone = tunnel.opener.sizes(1)["max_pktsize"]
        assert tunnel.opener.sizes(1, for_many=True)["max_pktsize"] < alone
        target = parse_target(make_target(endless).address)
        await asyncio.gather(*(tunnel.connect(target) for _ in range(50)))
        await eventually(lambda: all(channel.buffered for channel in tunnel.opener.channels))
        assert tunnel.opener.sizes(1)["max_pktsize"] < alone
        assert tunnel.opener.sizes(64 << 20)["max_pktsize"] == alone
