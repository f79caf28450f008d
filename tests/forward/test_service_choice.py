"""Which instance the clients of a `consul://` target reach, through the installed command, real sshd and Consul."""

import asyncio
import contextlib
import json
import re
import signal
from collections import Counter

import pytest

from tests.lab import command, manual
from tests.lab.consul import Agent
from tests.lab.named import own_folder  # noqa: F401
from tests.lab.target import dial, exchange
from tests.lab.waiting import until
from tests.lab.web import read_request, reply

PRIMARY = "consul://db?tag=primary"


@pytest.fixture(scope="module")
def consul(tmp_path_factory):
    with Agent(tmp_path_factory.mktemp("consul")) as agent:
        yield agent


@pytest.fixture
def servers(make_target):
    """Servers that each say their one-letter name, and then wait for the client to finish."""

    def start(name):
        async def serve(reader, writer):
            writer.write(name.encode())
            await reader.read()

        return make_target(serve)

    return {name: start(name) for name in "abc"}


def register(consul, name, server, service="db", status="passing", **fields):
    """Write straight to the catalog, so that the change can be read as soon as this returns."""
    entry = {"ID": name, "Service": service, "Port": server.port, **fields}
    check = {"CheckID": name, "Name": name, "ServiceID": name, "Status": status}
    consul.call("PUT", "catalog/register", {"Node": "n", "Address": "127.0.0.1", "Service": entry, "Check": check})


def promote(consul, servers, primary):
    for name in "ab":
        register(consul, name, servers[name], Tags=["primary"] * (name == primary))


@pytest.fixture
def start(sshd, consul, stack):
    """Run `tunnelkit open` under the name `t`, and return the ports of its forwards."""

    def start(gateway, *words, agent=consul):
        words = ["open", gateway, *words, *sshd.flags, "--consul-addr", agent.address, "--json", "--name=t"]
        return [forward["port"] for forward in stack.enter_context(command.Running(*words)).ready()["forwards"]]

    yield start
    consul.call("PUT", "catalog/deregister", {"Node": "n"})


def status():
    return json.loads(manual.in_process("status", "t", "--json").stdout)


@pytest.mark.parametrize("flags", [[], ["--resume"]], ids=["plain", "resume"])
def test_a_client_that_waits_out_an_outage_reaches_the_new_primary(start, consul, servers, link, flags):
    promote(consul, servers, "a")
    (port,) = start(link.address, PRIMARY, *flags)
    link.take_down()
    with dial(port) as client:
        until(lambda: status()["connections"])
        promote(consul, servers, "b")
        link.restore()
        assert client.recv(1) == b"b"
    assert servers["a"].total == 0

    # This client comes before anything shows that the link is lost, and another link then replaces the silent one.
    link.freeze(only_open=True)
    promote(consul, servers, "a")
    assert exchange(port, b"") == b"a"

    # This link falls silent, but in the end it answers again.
    link.freeze()
    promote(consul, servers, "b")
    with dial(port) as client:
        until(lambda: "silent" in [each["state"] for each in status()["links"]])
        link.restore()
        assert client.recv(1) == b"b"


@pytest.mark.parametrize("address", ["127.0.0.1", "localhost"])
def test_a_client_that_waits_for_a_failover_reaches_the_new_primary(start, consul, servers, sshd, link, address):
    register(consul, "a", servers["a"], Tags=["primary"], Address=address)
    (port,) = start(f"{link.address},{sshd.address}", PRIMARY)
    until(lambda: exchange(port, b"") == b"a")
    link.freeze()
    promote(consul, servers, "b")
    assert exchange(port, b"") == b"b"


def test_connect_reaches_the_new_primary_too(start, consul, servers, link):
    promote(consul, servers, "a")
    start(link.address, servers["c"].address)
    assert command.tunnelkit("connect", "@t", PRIMARY).stdout == "a"
    link.freeze(only_open=True)
    promote(consul, servers, "b")
    assert command.tunnelkit("connect", "@t", PRIMARY).stdout == "b"


def test_a_tunnel_that_wakes_asks_again(start, consul, servers, sshd):
    (port,) = start(sshd.address, PRIMARY, "--on-demand", "--idle-timeout=0.1")
    for primary in "ab":
        until(lambda: status()["state"] == "idle")
        promote(consul, servers, primary)
        assert exchange(port, b"") == primary.encode()


def test_the_last_answer_stands_only_while_consul_cannot_be_asked(start, servers, link, home):
    with Agent(home) as agent:
        promote(agent, servers, "a")
        (port,) = start(link.address, PRIMARY, "--target-timeout=2", agent=agent)
        agent.process.send_signal(signal.SIGSTOP)
        link.cut()
        assert exchange(port, b"") == b"a"
        agent.stop()
        assert [exchange(port, b"") for _ in range(8)] == [b"a"] * 8  # By now the watch pauses for seconds.
        agent.start()
        promote(agent, servers, "b")
        assert exchange(port, b"") == b"b"


def test_instances_serve_and_weigh_as_in_consuls_srv_answers(start, consul, servers, sshd):
    (port,) = start(sshd.address, "consul://db")

    def shares(clients):
        # The instance c is a marker. Once the tunnel has seen it come and go, it has seen every change before it.
        register(consul, "c", servers["c"])
        until(lambda: servers["c"].address in status()["forwards"][0]["instances"])
        register(consul, "c", servers["c"], status="critical")
        until(lambda: servers["c"].address not in status()["forwards"][0]["instances"])
        return Counter(exchange(port, b"").decode() for _ in range(clients))

    register(consul, "a", servers["a"], status="warning", Weights={"Passing": 9, "Warning": 0})
    assert shares(3) == {"a": 3}
    register(consul, "b", servers["b"])
    assert shares(3) == {"b": 3}
    register(consul, "a", servers["a"], Weights={"Passing": 9, "Warning": 3})
    assert shares(30)["a"] in (26, 27, 28)
    node_check = {"CheckID": "disk", "Name": "disk", "Status": "warning"}
    consul.call("PUT", "catalog/register", {"Node": "n", "Address": "127.0.0.1", "Check": node_check})
    assert shares(20)["a"] in (14, 15, 16)


@pytest.fixture
def counting_proxy(consul, make_target):
    """A relay to the agent, whose `most` is the largest number of connections that it has had at once."""

    async def copy(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def serve(reader, writer):
        proxy.most = max(proxy.most, proxy.open)
        answers, requests = await asyncio.open_connection("127.0.0.1", consul.port)
        await asyncio.gather(copy(reader, requests), copy(answers, writer))

    proxy = make_target(serve)
    proxy.most = 0
    return proxy


def test_hundreds_of_services_take_few_connections_and_are_all_followed(start, consul, servers, link, counting_proxy):
    names = [f"s{number}" for number in range(250)]
    for name in names:
        register(consul, name, servers["a"], service=name)
    targets = [f"consul://{name}" for name in names] + [f"again{number}=consul://s0" for number in range(50)]
    ports = start(link.address, *targets, agent=counting_proxy)
    assert {exchange(port, b"") for port in ports[::10]} == {b"a"}

    # A service that is only polled is asked about for each client, so not even the first one after a change is misled.
    def is_followed_at_once(number):
        register(consul, names[number], servers["b"], service=names[number])
        return exchange(ports[number], b"") == b"b"

    assert sum(map(is_followed_at_once, range(200, 250))) >= 40
    for name in names[:200]:
        register(consul, name, servers["b"], service=name)
    until(lambda: all(forward["instances"] == [servers["b"].address] for forward in status()["forwards"]))
    assert counting_proxy.most <= 40

    link.take_down()
    with dial(ports[249]) as client:
        register(consul, names[249], servers["c"], service=names[249])
        link.restore()
        assert client.recv(1) == b"c"


def test_a_link_that_keeps_failing_leaves_no_long_queries_at_the_agent(start, link, make_target):
    waits = []

    async def agent(reader, writer):
        while True:
            wait = re.search(r"wait=(\d+)s", (await read_request(reader))[1])
            if wait:
                waits.append(int(wait[1]))
                return await reader.read()
            writer.write(reply(b"[]", 200, b"X-Consul-Index: 1\r\n"))

    start(link.address, "consul://db", agent=make_target(agent))
    until(lambda: waits)
    link.cut()
    until(lambda: len(waits) > 1)
    assert max(waits) < 10
