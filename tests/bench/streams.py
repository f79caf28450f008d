"""The speed of `tunnel.connect`, on a program's own tunnel and on a running one that it has attached to."""

import asyncio
import os
import statistics
import time
from unittest import mock

import tunnelkit
from tests.bench.work import MIB
from tests.lab import command

SIZE = 256 * MIB


async def download(stream):
    await stream.send(b"D" + SIZE.to_bytes(8))
    left = SIZE
    while left:
        left -= len(await stream.receive())


async def upload(stream):
    await stream.send(b"U" + SIZE.to_bytes(8))
    for _ in range(SIZE // MIB):
        await stream.send(bytes(MIB))
    assert await stream.receive() == b"."


async def speed(entrance, target, transfer):
    async with entrance as tunnel, await tunnel.connect(target) as stream:
        started = time.perf_counter()
        await transfer(stream)
        return SIZE / (time.perf_counter() - started) / 1e6


def markdown(lab, rounds):
    """Return the table of medians. The two kinds of stream take turns within a round."""
    sshd, target = lab.sshd, f"127.0.0.1:{lab.target}"
    lines = ["| A stream, on loopback | own | borrowed |", "|---|--:|--:|"]
    with (
        mock.patch.dict(os.environ, XDG_STATE_HOME=lab.folder),
        command.Running("open", sshd.address, target, *sshd.flags, "--name", "bench", "--json") as running,
    ):
        running.ready()
        entrances = [tunnelkit.open(sshd.address, **sshd.settings), tunnelkit.attach("bench")]
        for transfer in (download, upload):
            figures = [[asyncio.run(speed(each, target, transfer)) for each in entrances] for _ in range(rounds)]
            own, borrowed = map(statistics.median, zip(*figures, strict=True))
            lines.append(f"| {transfer.__name__} (MB/s) | {own:,.0f} | {borrowed:,.0f} ({borrowed / own:.2f}×) |")
    return "\n".join(lines)
