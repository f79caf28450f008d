"""`consul://` targets, against real Consul behind real sshd."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunnelkit
from tests.lab import command
from tests.lab.consul import Agent
from tests.lab.named import own_folder  # noqa: F401
from tests.lab.target import dial, exchange, is_reset
from tests.lab.waiting import free_port, until
from tunnelkit.config.plan import Plan
from tunnelkit.config.sources import make_plan
from tunnelkit.model.addresses import Service, named, parse_forward, parse_target


@pytest.fixture(scope="module")
def shared_consul(tmp_path_factory):
    with Agent(tmp_path_factory.mktemp("consul")) as agent:
        yield agent


@pytest.fixture
def consul(shared_consul):
    yield shared_consul
    for name in shared_consul.call("GET", "agent/services"):
        deregister(shared_consul, name)


@pytest.fixture
def instance(make_target):
    """Start a server that says its name, and then echoes."""

    def start(name):
        async def serve(reader, writer):
            writer.write(name.encode())
            while data := await reader.read(100):
                writer.write(data)

        return make_target(serve)

    return start


def register(consul, name, port, **more):
    consul.call("PUT", "agent/service/register", {"ID": name, "Name": "db", "Port": port, **more})


def deregister(consul, name):
    consul.call("PUT", f"agent/service/deregister/{name}")


def instances(tunnel):
    return tunnel.status().forwards[0].instances


@pytest.mark.parametrize(
    ("text", "name", "listen", "service"),
    [
        ("consul://postgres", "postgres", ":0", Service("postgres")),
        ("db=5432:consul://postgres?tag=primary&dc=eu", "db", ":5432", Service("postgres", ("primary",), "eu")),
        (
            "[::1]:1:consul://3-web.x?tag=a%3Db&tag=c:d",
            "service_3_web_x",
            "[::1]:1",
            Service("3-web.x", ("a=b", "c:d")),
        ),
        ("/run/a.sock:consul://db", "db", "/run/a.sock", Service("db")),
    ],
)
def test_its_forms(text, name, listen, service):
    (spec,) = named([parse_forward(text)])
    assert (spec.name, str(spec.listen), spec.target) == (name, listen, service)
    plan = make_plan("box", [text])
    assert Plan.from_json(plan.to_json()).forwards == plan.forwards


@pytest.mark.parametrize(
    "text", ["consul://", "consul://db:5432", "consul://db/x", "consul://..", "consul://db?tga=a", "consul://db?tag="]
)
def test_a_bad_one_is_refused(text):
    with pytest.raises(tunnelkit.SettingsError, match=r"no port or path|the filters are"):
        parse_forward(text)


def test_it_is_no_target_for_a_reverse_forward():
    with pytest.raises(tunnelkit.SettingsError, match="the gateway connects to"):
        parse_forward("1:consul://db", "reverse")


@given(st.lists(st.text(min_size=1, max_size=8), max_size=3), st.text(max_size=8))
def test_it_reads_back_as_it_is_printed(tags, datacenter):
    service = Service("db", tuple(tags), datacenter)
    assert parse_target(str(service)) == service


def test_the_port_follows_a_service_that_moves_and_outlives_consul(sshd, link, instance, home):
    old, new = instance("old"), instance("new")
    with Agent(home) as consul:
        register(consul, "old", old.port)
        with tunnelkit.open(link.address, "consul://db", consul_addr=consul.address, **sshd.settings) as tunnel:
            assert instances(tunnel) == [old.address] and tunnel.status().connections_total == 0
            link.cut()  # The watch goes on over the next link.
            with dial(tunnel.port) as staying:
                assert staying.recv(3) == b"old"
                register(consul, "new", new.port)
                deregister(consul, "old")
                until(lambda: instances(tunnel) == [new.address])
                staying.sendall(b"!")
                assert staying.recv(1) == b"!" and exchange(tunnel.port, b"") == b"new"
            until(lambda: tunnel.status().connections == 0)
            consul.stop()
            link.cut()
            assert [exchange(tunnel.port, b"") for _ in range(3)] == [b"new"] * 3
            assert tunnel.status().ready and tunnel.status().errors == {}


def test_clients_are_spread_and_instances_that_fail_are_skipped(sshd, consul, instance, stack):
    full = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    stack.enter_context(dial(full.getsockname()[1]))  # From here on it answers nobody.
    ports = {"a": instance("a").port, "b": instance("b").port, "dead": free_port(), "deaf": full.getsockname()[1]}
    for name, port in ports.items():
        register(consul, name, port, Tags=["wanted"])
    register(consul, "untagged", instance("u").port)
    register(consul, "sick", instance("s").port, Tags=["wanted"], Check={"TTL": "1h", "Status": "critical"})
    settings = sshd.settings | {"consul_addr": consul.address, "target_timeout": 1}
    with tunnelkit.open(sshd.address, "consul://db?tag=wanted&dc=dc1", **settings) as tunnel:
        until(lambda: len(instances(tunnel)) == 4)
        answers = [exchange(tunnel.port, b"!") for _ in range(12)]
        assert set(answers) == {b"a!", b"b!"} and answers.count(b"a!") in range(4, 9)
        assert tunnel.status().errors == {}


def test_with_no_healthy_instance_a_client_waits_for_one_or_is_reset_with_that_cause(sshd, consul, instance, caplog):
    settings = sshd.settings | {"consul_addr": consul.address}
    with tunnelkit.open(sshd.address, "consul://db", hold=0.2, **settings) as tunnel:
        assert is_reset(tunnel.port) and tunnel.status().errors == {"no_instance": 1}
    assert "consul://db has no healthy instance" in caplog.text
    with pytest.raises(tunnelkit.TargetError, match="no healthy instance"):
        tunnelkit.start(sshd.address, "consul://db", check=True, **settings)
    with tunnelkit.open(sshd.address, "consul://db", **settings) as tunnel, dial(tunnel.port) as client:
        until(lambda: tunnel.status().connections)
        register(consul, "a", instance("a").port)
        assert client.recv(1) == b"a"


def test_a_consul_that_was_never_reached_is_named_as_the_cause(sshd, caplog):
    with tunnelkit.open(
        sshd.address, "consul://db", consul_addr=f"127.0.0.1:{free_port()}", hold=0, **sshd.settings
    ) as it:
        assert is_reset(it.port)
    assert "no healthy instance. Consul could not be asked" in caplog.text and "refused" in caplog.text


def test_the_watch_neither_wakes_an_idle_tunnel_nor_keeps_it_awake(sshd, link, consul, instance):
    settings = sshd.settings | {"consul_addr": consul.address, "on_demand": True, "idle_timeout": 0.2}
    with tunnelkit.open(link.address, "consul://db", **settings) as tunnel:
        for count, name in enumerate("ab"):
            register(consul, "only", instance(name).port)
            until(lambda: len(consul.call("GET", "health/service/db")) == 1)
            assert link.accepted == count and exchange(tunnel.port, b"") == name.encode()
            until(lambda: tunnel.status().state == "idle")


async def test_a_stream_and_doctor_take_one_too(sshd, consul, instance, monkeypatch):
    register(consul, "a", instance("a").port)
    monkeypatch.setenv("CONSUL_HTTP_ADDR", consul.address)
    async with tunnelkit.open(sshd.address, **sshd.settings) as tunnel, await tunnel.connect("consul://db") as stream:
        assert await stream.receive() == b"a"
    done = command.tunnelkit("doctor", sshd.address, "consul://db", "consul://missing", *sshd.flags)
    assert done.returncode == 14 and "consul://db takes connections" in done.stdout


def test_the_adapters_token_and_tls_settings_apply_also_in_the_background(sshd, instance, home):
    with Agent(home, secure=True) as consul:
        register(consul, "a", instance("a").port)
        token = consul.token('service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }')
        certificate, key = consul.authority.issue("client")
        env = {"CONSUL_HTTP_ADDR": f"https://localhost:{consul.tls_port}", "CONSUL_CACERT": consul.authority.file}
        env |= {"CONSUL_CLIENT_CERT": certificate, "CONSUL_CLIENT_KEY": key, "CONSUL_HTTP_TOKEN": token}
        done = command.tunnelkit(
            "open", sshd.address, f"{home}/db:consul://db", *sshd.flags, "--detach", "--name=db", env=env
        )
        assert (done.returncode, exchange(home / "db", b"")) == (0, b"a")
        shown = command.tunnelkit("status", "db").stdout
        assert "Instances of db: 127.0.0.1:" in shown and token not in shown + command.tunnelkit("logs", "db").stdout


def test_closing_does_not_wait_for_the_watch(sshd, consul):
    tunnel = tunnelkit.start(sshd.address, "consul://db", consul_addr=consul.address, drain="1h", **sshd.settings)
    tunnel.close(drain=True)
    assert tunnel.status().state == "closed"


def test_a_crash_in_a_watch_fails_the_tunnel(sshd, consul, instance, monkeypatch):
    with tunnelkit.open(sshd.address, "consul://db", consul_addr=consul.address, **sshd.settings) as tunnel:
        monkeypatch.setattr("tunnelkit.discovery.catalog.weight_from_json", lambda item: 1 / 0)
        register(consul, "a", instance("a").port)
        with pytest.raises(tunnelkit.TunnelError, match="ZeroDivisionError"):
            tunnel.wait()
        assert tunnel.status().state == "failed"
