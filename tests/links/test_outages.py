"""The same port through every kind of outage."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import asyncssh
import pytest

import tunnelkit
from tests.lab.quiz import Quiz
from tests.lab.sshd import make_key, public
from tests.lab.target import dial, exchange, is_reset
from tests.lab.waiting import free_port, until
from tunnelkit.config.sources import make_plan
from tunnelkit.links import dialler
from tunnelkit.runtime import loops, network
from tunnelkit.ssh.chain import plan_chain
from tunnelkit.ssh.gateway import Gateway


@pytest.mark.parametrize("outage", ["cut", "sshd restart", "frozen"])
def test_the_port_serves_again_with_no_call_from_the_program(make_sshd, make_link, echo, outage):
    sshd, events = make_sshd(), []
    link = make_link(sshd, delay=0.005)
    begin, end = {"cut": (link.take_down, link.restore), "sshd restart": (sshd.stop, sshd.start)}.get(
        outage, (link.freeze, link.restore)
    )
    settings = {"keepalive": 0.5, "target_timeout": 1} if outage == "frozen" else {}
    with tunnelkit.open(link.address, echo.address, on_event=events.append, **sshd.settings, **settings) as tunnel:
        with dial(tunnel.port) as mid_stream, ThreadPoolExecutor() as pool:
            mid_stream.sendall(b"a")
            assert mid_stream.recv(1) == b"a"
            begin()
            newcomer = pool.submit(exchange, tunnel.port, b"during")  # on a frozen link, its open is never answered
            with pytest.raises(ConnectionResetError):
                mid_stream.recv(1)
            assert not tunnel.status().ready
            end()
            assert newcomer.result() == b"during"
        assert exchange(tunnel.port) == b"ping"
        assert tunnel.status().reconnects == 1
    assert [event.kind for event in events] == ["connecting", "up", "reconnecting", "up", "closed"]
    assert ("keepalives" in events[2].message) == (outage == "frozen")


def test_a_held_client_is_reset_after_hold(sshd, link, echo):
    with tunnelkit.open(link.address, echo.address, hold=0.2, **sshd.settings) as tunnel:
        link.take_down()
        assert is_reset(tunnel.port)
        assert tunnel.status().errors == {"no_link": 1}


def test_a_silent_target_times_out_on_a_link_that_answers(sshd, stack):
    full = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    stack.enter_context(dial(port := full.getsockname()[1]))  # its one place is taken, so the next SYN is dropped
    with pytest.raises(tunnelkit.TargetError, match=r"timed out after 0\.2 s") as caught:
        tunnelkit.start(sshd.address, f"127.0.0.1:{port}", check=True, target_timeout=0.2, **sshd.settings)
    assert caught.value.reason == "timeout"


def test_a_failed_tunnel_keeps_its_port_resets_clients_and_leaves_the_body_running(make_sshd, echo, home):
    sshd = make_sshd()
    with tunnelkit.open(sshd.address, echo.address, **sshd.settings) as tunnel:
        sshd.host_key = make_key(home / "other")
        sshd.restart()
        with pytest.raises(tunnelkit.ChangedHostKeyError):
            tunnel.wait()
        assert tunnel.status().state == "failed" and "has changed" in tunnel.status().reason
        assert is_reset(tunnel.port)


def test_a_rejected_key_is_tried_again_only_when_it_changes(make_sshd, make_link, echo, home, monkeypatch):
    monkeypatch.setattr(dialler, "POLL", 0.01)
    sshd = make_sshd()
    link = make_link(sshd)
    with tunnelkit.open(link.address, echo.address, hold=1.2, **sshd.settings) as tunnel:
        sshd.authorized_keys.write_text(public(new_key := make_key(home / "new")))
        link.cut()
        until(lambda: "rejected the login" in (tunnel.status().reason or ""))
        assert is_reset(tunnel.port)  # a held client hurries other retries, but not this one
        assert (link.accepted, tunnel.status().state) == (2, "reconnecting")
        new_key.replace(sshd.key)
        until(lambda: tunnel.status().ready)
        assert link.accepted == 3


def test_retries_cover_a_gateway_that_is_late_but_not_a_bad_login(sshd, link, home, caplog):
    link.take_down()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(tunnelkit.start, link.address, connect_retries=100, **sshd.settings)
        until(lambda: "Trying again" in caplog.text)
        link.restore()
        with starting.result() as tunnel:
            assert tunnel.status().reconnects == 0
    with pytest.raises(tunnelkit.AuthError):
        tunnelkit.start(link.address, connect_retries=100, **sshd.settings | {"key": make_key(home / "wrong")})
    assert link.accepted == 2


def test_check_is_repeated_on_each_link_until_the_target_answers(sshd, link, make_target):
    target = make_target(port=free_port())
    with tunnelkit.open(link.address, target.address, check=True, **sshd.settings) as tunnel:
        until(lambda: target.total == 1)
        target.run(target.stop())
        link.cut()
        until(lambda: "refused" in (tunnel.status().reason or ""))
        target.run(target.start())
        until(lambda: tunnel.status().ready and target.total == 2)
        assert tunnel.status().connections_total == 0


async def test_dials_to_one_gateway_may_overlap(sshd, home):
    settings = sshd.settings | {"known_hosts": home / "hosts", "host_key_policy": "accept-new"}
    gateway = Gateway(plan_chain(make_plan(sshd.address, (), settings), sshd.address))
    for link in await asyncio.gather(*(gateway.dial() for _ in range(4))):
        await link.ping()
        assert not link.is_dead
        await link.aclose()
    assert len((home / "hosts").read_text().splitlines()) == 1


@pytest.mark.parametrize("run", [loops.run, asyncio.run])
def test_a_dial_may_be_cancelled_just_as_its_socket_is_taken_up(sshd, monkeypatch, run):
    gateway = Gateway(plan_chain(make_plan(sshd.address, (), sshd.settings), sshd.address))
    connect, socks = network.connect, []

    async def cancelled_dial():
        async def connect_then_cancel(*arguments):
            socks.append(await connect(*arguments))
            asyncio.get_running_loop().call_soon(scope.cancel)
            return socks[0]

        monkeypatch.setattr(network, "connect", connect_then_cancel)
        with anyio.CancelScope() as scope:
            await gateway.dial()
        await asyncio.sleep(0)  # A transport closes its socket in the next turn.
        return scope.cancelled_caught

    assert run(cancelled_dial())
    assert [sock.fileno() for sock in socks] == [-1]


class SlowLookups(Quiz):
    """Like sshd while its DNS hangs: nothing at all is answered for `stall` seconds after each open to `hangs`."""

    user, stall, asked = "quiz", 0, 0

    def connection_requested(self, host, port):
        if host != "hangs":
            return True
        self.asked += 1
        time.sleep(self.stall)
        raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "Temporary failure in name resolution")


def test_opens_that_may_have_stalled_a_link_are_not_replayed_in_a_burst(stack, make_link, echo):
    gateway = stack.enter_context(SlowLookups("secret"))
    link = make_link(gateway)
    settings = gateway.settings | {"password": "secret", "keepalive": 0.5}
    with tunnelkit.open(link.address, "hangs:80", echo.address, **settings) as tunnel:
        link.freeze()
        for _ in range(6):
            dial(tunnel["hangs"].port).close()
        until(lambda: tunnel.status().state == "reconnecting")
        link.cut()
        link.restore()
        until(lambda: tunnel.status().errors == {"target_unreachable": 6})
        assert gateway.asked == 1
        assert exchange(tunnel[f"port{echo.port}"].port) == b"ping"


def test_an_open_that_stalls_two_links_is_given_up(stack):
    gateway = stack.enter_context(SlowLookups("secret"))
    gateway.stall = 2.5
    with tunnelkit.open(gateway.address, "hangs:80", password="secret", keepalive=0.3, **gateway.settings) as tunnel:
        assert is_reset(tunnel.port)
        until(lambda: tunnel.status().ready)
        assert (tunnel.status().errors, gateway.asked) == ({"target_timeout": 1}, 2)
