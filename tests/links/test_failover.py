"""Several gateways, and links that are replaced before they are known to be dead."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tunnelkit
from tests.lab import command
from tests.lab.agent import Agent
from tests.lab.engine import started
from tests.lab.keys import fingerprint
from tests.lab.named import cli, own_folder, write_file  # noqa: F401
from tests.lab.probe import get
from tests.lab.ssh import script
from tests.lab.target import deaf, dial, exchange
from tests.lab.waiting import eventually, free_port, until
from tunnelkit.config.sources import make_plan
from tunnelkit.links import silence
from tunnelkit.model.addresses import parse_gateways, parse_target
from tunnelkit.ssh.chain import plan_chains

NO_KEEPALIVES = 1000
"""With this, only make-before-break can replace a frozen link within a test's patience."""


@pytest.fixture
def pair(make_sshd):
    """Two servers with host keys of their own, and the settings that suit both."""
    first, second = make_sshd(), make_sshd()
    second.authorized_keys.write_text(first.authorized_keys.read_text())
    pins = [fingerprint(first.host_key), fingerprint(second.host_key)]
    return first, second, {"key": str(first.key), "ssh_config": "none", "host_key": pins}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("a,b:2", ("a", "b:2")),
        ("me@a, you@b,c", ("me@a", "you@b", "c")),
        ("a,me@b", ("a,me@b",)),
        (["a", "me@b"], ("a", "me@b")),
        ("[a,b],[::1]:2,c,c", ("[a,b]", "[::1]:2", "c")),
    ],
)
def test_a_list_is_split_at_commas_but_not_in_a_user_name(given, expected):
    assert parse_gateways(given) == expected


@pytest.mark.parametrize("given", ["a,", ",a", [], ["a", 3], ["a,b"], list("abcdefghijklmnopq")])
def test_a_bad_list_is_refused(given):
    with pytest.raises(tunnelkit.SettingsError):
        parse_gateways(given)


def test_each_has_its_own_address_and_block_and_settings_apply_to_all(home, monkeypatch):
    (home / "config").write_text("Host a\nPort 1\nHost b\nUser bee\nPort 2\n")

    def places(**settings):
        chains = plan_chains(make_plan("me@a,b,c:3", (), {"ssh_config": home / "config"} | settings))
        return [(chain[-1].config.user, chain[-1].config.port) for chain in chains]

    assert places()[:2] == [("me", 1), ("bee", 2)] and places()[2][1] == 3
    assert places(user="all", port=9) == [("all", 9)] * 3
    monkeypatch.setenv("TUNNELKIT_USER", "env")
    assert [user for user, _ in places()] == ["me", "env", "env"]


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_only_requests_in_flight_fail_when_the_gateway_in_use_goes(pair, make_link, echo, fault):
    first, second, settings = pair
    before, events, outcomes, stop = make_link(first), [], [], threading.Event()
    gateways, reverse = [before.address, second.address], f"{free_port()}:{echo.address}"
    settings |= {"keepalive": NO_KEEPALIVES, "on_event": events.append}
    if fault == "killed":  # A frozen sshd would go on holding the port, as both are on this machine.
        settings["reverse"] = f"back={reverse}"

    def request_steadily(port):
        while not stop.is_set():
            try:
                outcomes.append(exchange(port) == b"ping")
            except OSError:
                outcomes.append(False)

    with tunnelkit.open(gateways, f"db={echo.address}", **settings) as tunnel, ThreadPoolExecutor() as threads:
        try:
            threads.submit(request_steadily, tunnel["db"].port)
            until(lambda: len(outcomes) > 20)
            assert second.count("Connection from") == 0
            first.stop() if fault == "killed" else before.freeze()
            assert [exchange(tunnel["db"].port) for _ in range(20)] == [b"ping"] * 20
            status = until(lambda: (status := tunnel.status()).ready and status)
            assert fault == "frozen" or exchange(tunnel["back"].port) == b"ping"
        finally:
            stop.set()
            before.cut()
    assert outcomes.count(False) <= 1
    assert (status.gateway, status.failovers) == (",".join(gateways), 1)
    assert [link.gateway for link in status.links if link.state == "up"] == [second.address]
    assert [event.gateway for event in events if event.kind == "failover"] == [second.address]


def test_a_silent_first_gateway_is_passed_over_long_before_its_timeout(sshd, make_target, caplog):
    silent = make_target(deaf).address
    with tunnelkit.open([silent, sshd.address], connect_timeout=1000, **sshd.settings) as tunnel:
        assert [link.gateway for link in tunnel.status().links] == [sshd.address]
    assert "slow to answer" in caplog.text


async def test_the_loser_of_a_race_is_not_even_told_the_user_name(make_quiz, make_link):
    async def approve(say):
        await eventually(lambda: second.links)
        await asyncio.sleep(1)
        return True

    first, second = make_quiz(approve=approve), make_quiz(approve=approve)
    gateways = [make_link(first, delay=0.25).address, make_link(second, delay=0.25).address]
    pins = [quiz.host_key.get_fingerprint() for quiz in (first, second)]
    async with tunnelkit.open(gateways, host_key=pins, ssh_config="none"):
        assert (first.users, second.users) == (["quiz"], [])


def test_a_changed_key_takes_one_out_and_with_none_left_each_cause_is_given(pair, caplog):
    first, second, settings = pair
    settings["host_key"] = fingerprint(second.host_key)
    with tunnelkit.open([first.address, second.address], **settings) as tunnel:
        assert tunnel.status().ready and "That gateway is not tried again" in caplog.text
    second.stop()
    caplog.clear()
    with pytest.raises(tunnelkit.ChangedHostKeyError, match=r"(?s)does not match the pinned.*refused the connection"):
        tunnelkit.start([first.address, second.address], **settings)
    assert "pinned" not in caplog.text


def test_trust_and_doctor_cover_them_all(pair, cli, echo, home):  # noqa: F811
    first, second, _ = pair
    flags = ["-i", first.key, "-F", "none", "--known-hosts", home / "hosts", "--json"]
    gateways = f"{first.address},{second.address}"
    recorded = [json.loads(line)["fingerprint"] for line in cli("trust", gateways, *flags).stdout.splitlines()]
    assert recorded == [fingerprint(first.host_key), fingerprint(second.host_key)]
    first.stop()
    done = cli("doctor", gateways, echo.address, *flags)
    steps = [(step["step"], step["ok"]) for step in json.loads(done.stdout)["steps"]]
    assert done.returncode == 10 and ("tcp", False) in steps and steps[-1] == ("target", True)


@pytest.mark.parametrize("source", ["file", "environment"])
def test_up_fails_over_and_its_metrics_show_it(pair, write_file, cli, echo, source):  # noqa: F811
    first, second, settings = pair
    target, health, env = f"db=0:{echo.address}", free_port(), {}
    if source == "file":
        write_file(db={"gateway": [first.address, second.address], "targets": [target], **settings})
    else:
        given = settings | {"gateway": f"{first.address},{second.address}", "targets": target}
        env = {f"TUNNELKIT_{k.upper()}": v if isinstance(v, str) else ",".join(v) for k, v in given.items()}
    with command.Running("up", "--json", "--health", health, env=env) as running:
        port = running.ready()["forwards"][0]["port"]
        first.stop()
        assert exchange(port) == b"ping" and get(health)[0] == 200
        assert source != "file" or "failed over to another gateway 1 time" in cli("status", "db").stdout
        samples = [s for family in text_string_to_metric_families(get(health, "/metrics")[1]) for s in family.samples]
    shown = {(sample.name, sample.labels.get("gateway"), sample.value) for sample in samples}
    assert {("tunnelkit_links", second.address, 1), ("tunnelkit_failovers_total", None, 1)} <= shown


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_new_link_serves_new_clients_and_the_old_one_keeps_its_own(sshd, link, echo, host):
    with tunnelkit.open(link.address, f"{host}:{echo.port}", keepalive=NO_KEEPALIVES, **sshd.settings) as tunnel:
        with dial(tunnel.port) as old:
            old.sendall(b"a")
            assert old.recv(1) == b"a"
            link.freeze(only_open=True)
            assert exchange(tunnel.port) == b"ping"
            assert [each.state for each in tunnel.status().links] == ["draining", "up"]
            link.restore()
            old.sendall(b"b")
            assert old.recv(1) == b"b"
        until(lambda: len(tunnel.status().links) == 1, "the old link to be closed")
        assert (tunnel.status().errors, tunnel.status().reconnects) == ({}, 1)


def test_a_link_that_answers_first_is_kept(sshd, link, echo):
    with tunnelkit.open(link.address, echo.address, **sshd.settings) as tunnel, dial(tunnel.port) as client:
        link.freeze()
        client.sendall(b"a")
        until(lambda: link.accepted == 2 and tunnel.status().links[0].state == "silent")
        link.thaw_oldest()
        assert client.recv(1) == b"a"
        until(lambda: [each.state for each in tunnel.status().links] == ["up"])
        assert tunnel.status().reconnects == 0


def test_a_link_is_probed_at_once_after_a_suspend(sshd, link, monkeypatch):
    with tunnelkit.open(link.address, keepalive=NO_KEEPALIVES, **sshd.settings) as tunnel:
        tunnel.remote("true")  # Its first keepalive has been answered by now.
        link.freeze(only_open=True)
        hours = iter(range(0, 10**9, 3600))  # Each tick finds that an hour has passed.
        monkeypatch.setattr(silence, "wall_clock", lambda: next(hours))
        until(lambda: tunnel.status().reconnects)


@pytest.mark.parametrize("how", ["prompt", "round", "signature"])
async def test_no_link_is_dialled_beside_one_whose_login_needed_a_person(
    sshd, make_quiz, make_link, stack, home, monkeypatch, how
):
    if how == "signature":
        monkeypatch.setenv("SSH_ASKPASS", str(script(home / "confirm", "sleep 0.6")))
        monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
        agent = stack.enter_context(Agent("-c", sshd.key))
        server, settings = sshd, {"key": None, "ssh_option": f"IdentityAgent {agent.path}"}
    elif how == "prompt":
        server, settings = make_quiz("secret"), {"on_prompt": lambda prompt: "secret"}
    else:
        server, settings = make_quiz(rounds=[{"Password:": "secret"}]), {"password": "secret"}
    link = make_link(server)
    async with started(link.address, **server.settings | settings) as engine:
        link.freeze(only_open=True)
        opening = asyncio.create_task(engine.connect(parse_target("localhost:1")))
        await eventually(lambda: engine.status().links[0].state == "silent")
        link.restore()
        with contextlib.suppress(tunnelkit.TargetError):
            await opening
        assert link.accepted == 1


def test_no_link_is_dialled_beside_one_with_a_round_trip_of_800_ms(sshd, make_link, echo):
    link = make_link(sshd, delay=0.4)
    with tunnelkit.open(link.address, echo.address, **sshd.settings) as tunnel:
        assert [exchange(tunnel.port) for _ in range(2)] == [b"ping"] * 2
        assert link.accepted == 1 and tunnel.status().links[0].round_trip_ms > 700


@pytest.mark.parametrize("queue", [64 << 10, 128 << 20], ids=["short queue", "endless queue"])
def test_no_link_is_dialled_beside_one_that_an_upload_saturates(sshd, make_link, make_target, echo, queue):
    taken = []

    async def sink(reader, writer):
        while data := await reader.read(65536):
            taken.append(len(data))

    link = make_link(sshd, rate=125_000, queue=queue)
    opening = tunnelkit.open(link.address, make_target(sink).address, drain=0, **sshd.settings)
    # The rest of the upload is cut off. That is an error of the close unless the cut is noticed before it.
    with contextlib.suppress(tunnelkit.UndeliveredError), opening as tunnel:
        with dial(tunnel.port) as upload:
            upload.sendall(bytes(2 << 20))
            until(lambda: sum(taken) > 800_000)
            assert link.accepted == 1 and tunnel.status().links[0].state == "up"
            link.take_down()


async def test_a_gateway_whose_login_was_cut_short_by_a_recovery_is_not_tried_unattended_again(sshd, link, make_quiz):
    async def push(say):
        link.thaw_oldest()
        await asyncio.Event().wait()

    quiz = make_quiz(approve=push)
    settings = sshd.settings | {"host_key": [fingerprint(sshd.host_key), quiz.host_key.get_fingerprint()]}
    async with started([link.address, quiz.address], **settings) as engine:
        link.freeze()
        await engine.pool.links[0].ping()
        await eventually(lambda: not engine.pool.keeper.diallers[1].takes_unattended)
        assert len(quiz.users) == 1
