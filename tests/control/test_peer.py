import asyncio
import socket

import pytest

from tests.lab.waiting import eventually
from tunnelkit.control import messages
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.errors import TunnelError
from tunnelkit.model.events import Event


@pytest.fixture
async def pair():
    """Two peers, and the calls of `hang` that are under way."""
    hanging = set()

    async def answer(name, args):
        if name == "hang":
            hanging.add(task := asyncio.current_task())
            task.add_done_callback(hanging.discard)
            await asyncio.Event().wait()
        return {"echo": lambda: args, "large": lambda: " " * 2000}[name]()

    peers = [Peer(sock, answer) for sock in socket.socketpair()]
    yield *peers, hanging
    for each in peers:
        each.close()
        await each.wait_closed()


async def test_values_travel_both_ways(pair):
    values = ["\udc80é", Event("up", "text"), {"refused": 1}, None]
    assert await pair[0].ask("echo", *values) == await pair[1].ask("echo", *values) == values


async def test_cancelling_a_call_or_hanging_up_ends_the_work(pair):
    ours, theirs, hanging = pair
    first, second = (asyncio.create_task(ours.ask("hang")) for _ in range(2))
    await eventually(lambda: len(hanging) == 2)
    first.cancel()
    await eventually(lambda: len(hanging) == 1)
    theirs.close()
    with pytest.raises(PeerLost):
        await second
    await eventually(lambda: not hanging)


async def test_a_bug_or_an_answer_that_is_too_large_fails_only_that_call(pair, monkeypatch):
    monkeypatch.setattr(messages, "MAX_MESSAGE", 1000)
    for name, message in (("large", "More than 1000 bytes"), ("unknown", "Unexpected KeyError")):
        with pytest.raises(TunnelError, match=message):
            await pair[0].ask(name)
    assert await pair[0].ask("echo", 1) == [1]
