import asyncio
import gc
import os
from unittest.mock import ANY

import anyio
import pytest

import tunnelkit
from tests.lab.command import Running
from tests.lab.engine import started
from tests.lab.target import dial, exchange, reset
from tests.lab.waiting import eventually, free_port
from tunnelkit.control.local import LocalHandle


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


async def ask(forward, data=b"ping"):
    return await asyncio.to_thread(exchange, forward.address, data)


@pytest.fixture
async def tunnel(sshd, link, echo):
    async with tunnelkit.open(link.address, f"echo={echo.address}", **sshd.settings) as tunnel:
        yield tunnel


async def test_a_tunnel_works_as_a_fixture_and_reports_its_status(tunnel, link, echo):
    assert await ask(tunnel) == b"ping"
    assert (tunnel.address, tunnel.url) == (f"127.0.0.1:{tunnel.port}", f"http://127.0.0.1:{tunnel.port}")
    await eventually(lambda: tunnel.status().connections == 0)
    counters = {"connections": 0, "connections_total": 1, "bytes_sent": 4, "bytes_received": 4, "errors": {}}
    place = {"host": "127.0.0.1", "port": tunnel.port, "address": tunnel.address}
    place["listen"] = place["address"]
    assert tunnel.status().to_json() == {
        "name": None,
        "gateway": link.address,
        "pid": os.getpid(),
        "state": "up",
        "forwards": [{"name": "echo", "target": echo.address, "kind": "local", **place, **counters, "instances": None}],
        "links": [{"gateway": link.address, "state": "up", "round_trip_ms": ANY, "connections": 0}],
        "failovers": 0,
        "resumed": 0,
        "down_since": None,
        "file": None,
        "ready": True,
        "reason": None,
        "reconnects": 0,
        **counters,
    }


@pytest.mark.no_cover
async def test_1000_sessions_with_a_third_reset_leave_nothing_behind(sshd, link, make_target):
    async def long_reply(reader, writer):
        writer.write(bytes(int(await reader.readline())))

    def session(number):
        with dial(tunnel.port) as sock:
            sock.sendall(b"%d\n" % (1_000_000 if number % 3 == 0 else 20_000))
            if number % 3 == 0:
                assert sock.recv(1000)
                reset(sock)
            else:
                assert len(sock.makefile("rb").read()) == 20_000

    target = make_target(long_reply)
    async with started(link.address, target.address, **sshd.settings) as engine:
        tunnel, (ssh,), opener = tunnelkit.Tunnel(LocalHandle(engine)), engine.pool.links, engine.opener
        await ssh.ping()
        before = descriptors(), len(asyncio.all_tasks())
        await asyncio.gather(*(asyncio.to_thread(session, number) for number in range(1000)))
        await eventually(lambda: not (target.open or engine.admission.taken or opener.channels or ssh.channels))
        await eventually(lambda: descriptors() <= before[0] and len(asyncio.all_tasks()) <= before[1])
        assert (opener.budget.charged, opener.budget.extra_credit, opener.budget.busy) == (0, 0, set())
        await asyncio.to_thread(session, 1)
        assert (tunnel.status().connections_total, tunnel.status().reconnects) == (1001, 0)


def test_2000_connections_at_once(sshd, link, echo, stack):
    process = stack.enter_context(Running("open", link.address, echo.address, "--json", *sshd.flags))
    port = process.ready()["forwards"][0]["port"]
    clients = [stack.enter_context(dial(port)) for _ in range(2000)]
    for number, client in enumerate(clients):
        client.sendall(b"%04d" % number)
    assert [client.recv(4) for client in clients] == [b"%04d" % number for number in range(2000)]
    assert echo.open == 2000


async def test_forwards_are_added_and_removed_live(tunnel, echo):
    first, second = await asyncio.gather(*(tunnel.forward(f"localhost:{echo.port}") for _ in range(2)))
    assert list(tunnel.forwards) == ["echo", "localhost", f"localhost_{echo.port}"]
    with pytest.raises(tunnelkit.SettingsError, match=f"echo, localhost, localhost_{echo.port}"):
        _ = tunnel.port
    with pytest.raises(tunnelkit.ListenError):
        await tunnel.forward(f"{first.port}:db:1")
    with pytest.raises(tunnelkit.SettingsError, match="Two forwards"):
        await tunnel.forward("echo=db:1")

    with dial(first.port) as doomed, dial(second.port) as bystander:
        await eventually(lambda: echo.open == 2)
        await first.aclose()
        await first.aclose()
        with pytest.raises(ConnectionResetError):
            await asyncio.to_thread(doomed.recv, 1)
        bystander.sendall(b"a")
        assert await asyncio.to_thread(bystander.recv, 1) == b"a"
    with pytest.raises(ConnectionRefusedError):
        dial(first.port)
    with pytest.raises(KeyError, match="There are: echo"):
        tunnel["localhost"]
    assert tunnel.status().ready and tunnel.status().connections_total == 2


async def test_an_error_leaves_the_block_as_itself_with_the_targets_failure_noted(sshd):
    with pytest.raises(ConnectionResetError) as caught:
        async with tunnelkit.open(sshd.address, f"127.0.0.1:{free_port()}", **sshd.settings) as tunnel:
            await asyncio.to_thread(lambda: dial(tunnel.port).recv(1))
    assert "refused the connection" in caught.value.__notes__[0]


@pytest.mark.parametrize("how", ["normally", "cancelled", "cancel scope", "cancelled while entering", "frozen link"])
async def test_nothing_is_left_however_the_block_ends(sshd, link, echo, how):
    async def use():
        async with tunnelkit.open(link.address, echo.address, **sshd.settings) as tunnel:
            clients.append(dial(tunnel.port))
            await eventually(lambda: echo.open)
            if how == "frozen link":
                link.freeze()
            if "cancel" in how:
                inside.set()
                await asyncio.Event().wait()

    before, tasks, clients, inside = descriptors(), asyncio.all_tasks(), [], asyncio.Event()
    if how == "cancel scope":
        async with anyio.create_task_group() as group:
            group.start_soon(use)
            await inside.wait()
            group.cancel_scope.cancel()
    elif "cancel" in how:
        if how == "cancelled while entering":
            link.freeze()
        task = asyncio.create_task(use())
        await eventually(lambda: inside.is_set() or (link.frozen and link.accepted))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    else:
        await use()
    for client in clients:
        with client, pytest.raises(ConnectionResetError):
            await asyncio.to_thread(client.recv, 1)
    link.restore()
    await eventually(lambda: asyncio.all_tasks() == tasks and descriptors() <= before)


async def test_wait_returns_when_closed_and_a_broken_callback_harms_nothing(sshd, echo, caplog):
    async def broken(event):
        raise RuntimeError(f"from the callback, at {event.kind}")

    async with tunnelkit.open(sshd.address, echo.address, on_event=broken, **sshd.settings) as tunnel:
        waiting = asyncio.create_task(tunnel.wait())
        assert await ask(tunnel) == b"ping"
        assert not waiting.done()
    await waiting
    assert tunnel.status().state == "closed" and "from the callback, at up" in caplog.text


async def test_target_failures_are_all_counted_but_not_all_logged(sshd, caplog):
    async with tunnelkit.open(sshd.address, **sshd.settings) as tunnel:
        target = f"127.0.0.1:{free_port()}"
        await asyncio.gather(*(tunnel.connect(target) for _ in range(50)), return_exceptions=True)
        assert tunnel.status().errors == {"target_refused": 50}
    assert 1 <= caplog.text.count("refused the connection") < 5


async def test_an_idle_tunnel_closes_itself_only_once_its_last_client_has_gone(sshd, echo):
    async with tunnelkit.open(sshd.address, echo.address, idle_timeout=0.5, **sshd.settings) as tunnel:
        with dial(tunnel.port), pytest.raises(TimeoutError):
            await asyncio.wait_for(tunnel.wait(), 1)
        await tunnel.wait()
        assert tunnel.status().state == "closed"


@pytest.mark.no_cover
def test_a_crowd_of_stalled_readers_does_not_silence_the_gateway(sshd, make_target, echo, stack):
    async def long_reply(reader, writer):
        writer.write(reply)

    reply = bytes(1 << 20)
    targets = f"flood={make_target(long_reply).address}", f"echo={echo.address}"
    tunnel = stack.enter_context(tunnelkit.open(sshd.address, *targets, **sshd.settings))
    for client in [stack.enter_context(dial(tunnel["flood"].port)) for _ in range(600)]:
        assert client.recv(1)
    assert exchange(tunnel["echo"].port) == b"ping"
    assert tunnel.status().errors == {}  # A link that had been given up would have reset them.
