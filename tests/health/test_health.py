"""The health server and its metrics, in this process and on the loop that the command uses."""

import contextlib
import json
import socket
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.fuzz.wire_parsers import check_health
from tests.lab.background import Background
from tests.lab.probe import get
from tests.lab.target import Target, dial, exchange, is_reset, read_all, reset
from tests.lab.waiting import free_port, until
from tunnelkit import ListenError
from tunnelkit.config.sources import make_plan
from tunnelkit.engine.engine import Engine
from tunnelkit.health import metrics
from tunnelkit.health import server as health
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.status import Status

READY = Status(None, "jump", 1, "up", [], True, None, 0, 0, 0, 0, 0, {})
DOWN = replace(READY, name="db", state="reconnecting", ready=False, reason="It is down.")
REQUEST = b"GET /readyz HTTP/1.1\r\nHost: localhost\r\n\r\n"


class Server(Background):
    """Health for the tunnel of `request`, or else for a tunnel that is always ready."""

    def __init__(self, request=None):
        self.request, self.port, self.stack = request, free_port(), contextlib.AsyncExitStack()
        self.faults = []

    async def start(self):
        self.loop.set_exception_handler(lambda _, fault: self.faults.append(fault))
        if self.request:
            self.tunnel = Engine(self.request)
            self.stack.push_async_callback(self.tunnel.close)
            await self.tunnel.start()
            self.ports = {forward.name: forward.port for forward in self.tunnel.status().forwards}
        serving = health.health_server(
            Endpoint(port=self.port),
            lambda: [self.tunnel.status(public=True) if self.request else READY],
            self.faults.append,
        )
        await self.stack.enter_async_context(serving)

    async def stop(self):
        await self.stack.aclose()


@pytest.fixture
def server():
    with Server() as server:
        yield server
    assert not server.faults


@pytest.fixture
def watch(stack, sshd, link):
    def start(*targets, **more):
        return stack.enter_context(Server(make_plan(link.address, targets, sshd.settings | more)))

    return start


def answer(path, *tunnels, method="GET"):
    response = health.respond(f"{method} {path} HTTP/1.0\r\n\r\n".encode(), lambda: tunnels)
    return int(response.split()[1]), response.partition(b"\r\n\r\n")[2].decode()


def samples(text):
    return {
        (sample.name.removeprefix("tunnelkit_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_ready_only_while_every_tunnel_is():
    assert answer("/readyz?verbose", READY, READY) == (200, "ready\n")
    assert answer("/readyz", READY, DOWN) == (503, "db: It is down.\n")
    assert answer("/readyz", DOWN, method="HEAD") == (503, "")
    assert answer("/healthz", DOWN) == (200, "ok\n")


def test_status_has_one_shape_for_any_number_of_tunnels():
    assert json.loads(answer("/status", DOWN)[1]) == DOWN.to_json() | {"tunnels": [DOWN.to_json()]}
    assert json.loads(answer("/status", READY, DOWN)[1]) == {
        "ready": False,
        "tunnels": [READY.to_json(), DOWN.to_json()],
    }


def test_it_is_read_only_and_repeats_nothing():
    for method in ("POST", "PUT", "DELETE", "CONNECT"):
        assert answer("/readyz", READY, method=method)[0] == 405
    code, body = answer("/<script>", READY)
    assert code == 404 and "script" not in body


def test_a_name_stays_a_label():
    name = 'a"} 1\nforged{b="\\'
    assert samples(metrics.render([replace(READY, name=name)]).decode())["ready", name] == 1


@settings(max_examples=150)
@given(st.integers(0, len(REQUEST)), st.integers(0, 8), st.binary(max_size=12), st.sampled_from([1, 1, 3000]))
def test_any_damage_to_a_request_gets_a_proper_answer(at, dropped, added, times):
    check_health(REQUEST[:at] + added * times + REQUEST[at + dropped :])


def test_a_request_may_come_in_pieces(server):
    assert [health.respond(REQUEST[:size], list) for size in range(len(REQUEST))] == [None] * len(REQUEST)
    with dial(server.port) as sock:
        sock.sendall(REQUEST[:9])
        assert get(server.port)[0] == 200
        sock.sendall(REQUEST[9:])
        assert read_all(sock).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "sent, code",
    [
        (b"GET /" + b"a" * 100_000, 431),
        (b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 10_000, 431),
        (b"\x16\x03\x01\x02\x00", 400),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n" + bytes(100_000), 405),
    ],
    ids=["long path", "many headers", "TLS", "large body"],
)
def test_bad_and_oversized_requests_are_refused(server, sent, code):
    assert exchange(server.port, sent).startswith(b"HTTP/1.1 %d" % code)


def test_a_client_that_never_stops_sending_is_cut_off(server, monkeypatch):
    monkeypatch.setattr(health, "TIME_LIMIT", 600)
    with dial(server.port) as sock, pytest.raises(ConnectionError):
        for _ in range(1024):
            sock.sendall(b"a" * 65536)


def test_a_slow_client_is_dropped(server, monkeypatch):
    monkeypatch.setattr(health, "TIME_LIMIT", 0.05)
    with dial(server.port) as sock:
        assert sock.recv(1) == b""


def test_idle_clients_cannot_shut_out_a_probe(stack, monkeypatch):
    monkeypatch.setattr(health, "TIME_LIMIT", 600)
    monkeypatch.setattr(health, "MAX_CLIENTS", 8)
    server = stack.enter_context(Server())
    idle = [stack.enter_context(dial(server.port)) for _ in range(20)]
    assert get(server.port) == (200, "ready\n")
    assert [sock.recv(1) for sock in idle[:13]] == [b""] * 13


def test_clients_that_reset_leave_no_fault(server):
    for _ in range(100):
        sock = dial(server.port)
        sock.sendall(REQUEST)
        reset(sock)
    assert get(server.port)[0] == 200


def test_a_bare_port_is_on_loopback_only(server):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", server.port))


async def test_an_address_that_cannot_be_had(echo):
    for where, why in [(Endpoint(port=echo.port), "already in use"), (Endpoint("a..b", 1), "not known")]:
        with pytest.raises(ListenError, match=f"{why}.*TUNNELKIT_HEALTH"):
            async with health.health_server(where, list, print):
                pass


def test_a_request_never_dials(watch, link, echo):
    server = watch(echo.address, check=True)
    until(lambda: echo.total == 1)
    for path in ("/healthz", "/readyz", "/status", "/metrics") * 3:
        assert get(server.port, path)[0] == 200
    assert exchange(*server.ports.values()) == b"ping"  # any dial for them would have come before this one
    assert (echo.total, link.accepted) == (2, 1)


def test_with_check_each_target_must_answer_on_each_link(watch, link):
    with Target(port=free_port()) as target:
        server = watch(target.address, check=True)
    assert get(server.port)[0] == 200
    link.cut()
    until(lambda: f"{target.address} refused" in get(server.port)[1])
    assert get(server.port)[0] == 503
    with Target(port=target.port):
        until(lambda: get(server.port)[0] == 200)


def test_unready_while_a_reverse_port_is_taken(watch, link, echo):
    port = free_port()
    server = watch(reverse=f"127.0.0.1:{port}:{echo.address}")
    link.abandon()  # the gateway keeps the port for the old link
    until(lambda: str(port) in get(server.port)[1].replace(str(link.port), ""))
    assert get(server.port)[0] == 503
    link.cut()
    until(lambda: get(server.port)[0] == 200)
    assert exchange(port) == b"ping"


def test_metrics_follow_the_tunnel(watch, link, echo):
    server = watch(f"a={echo.address}", f"b=127.0.0.1:{free_port()}")

    def has(*key, value):
        name, *labels = key
        return samples(get(server.port, "/metrics")[1])[name, *sorted([*labels, "default"])] == value

    assert has("errors_total", "b", "target_refused", value=0)
    assert is_reset(server.ports["b"])
    assert has("errors_total", "b", "target_refused", value=1)
    assert exchange(server.ports["a"]) == b"ping"
    with dial(server.ports["a"]) as sock:
        sock.sendall(b"x")
        assert sock.recv(1) == b"x"
        until(lambda: has("open_connections", "a", value=1))
        assert has("connections_total", "a", value=2)
        assert has("bytes_total", "a", "sent", value=5) and has("bytes_total", "a", "received", value=5)
        link.take_down()
        until(lambda: has("errors_total", "a", "link_lost", value=1) and has("link_state", "reconnecting", value=1))
    assert has("link_up", value=0) and has("ready", value=0) and has("link_state", "up", value=0)
    link.restore()
    until(lambda: has("ready", value=1))
    assert has("link_up", value=1) and has("reconnects_total", value=1) and has("open_connections", "a", value=0)
