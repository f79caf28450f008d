"""A remembered port leads where its user meant, or nowhere."""

import json
import os
import socket

import pytest

import tunnelkit as library
from tests.lab.command import Running
from tests.lab.named import files_of
from tests.lab.target import exchange, is_listening
from tests.lab.waiting import free_port, until
from tunnelkit.model.addresses import named, parse_forward
from tunnelkit.model.ports import KnownPort, inherited

ONE, TWO = "127.0.0.11:6379", "127.0.0.12:6379"


@pytest.fixture
def ports(cli):
    """Run a command that must succeed, and return the port of each target of the tunnel `s` afterwards."""

    def after(*arguments):
        done = cli(*arguments)
        assert done.returncode == 0, done
        after.warnings = [line for line in done.stderr.splitlines() if "warning" in line]
        return {each["target"]: each["port"] for each in json.loads(cli("status", "s", "--json").stdout)["forwards"]}

    return after


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([ONE, TWO], [TWO, ONE], [2, 1]),
        ([ONE, TWO], [TWO], [2]),
        ([ONE], [TWO], [None]),
        ([ONE], [ONE, ONE], [1, None]),
        ([ONE, ONE], [TWO, ONE, ONE], [None, 2, 1]),
        (["db.staging:1"], ["db.production:1"], [None]),
        (["db.staging:1"], ["db=db.production:1"], [None]),
        (["db=db.staging:1"], ["db.production:1"], [None]),
        (["db=db.staging:1"], ["db=db.production:1"], [1]),
        (["db.staging:1"], ["db=db.staging:1"], [1]),
        ([f"a={ONE}", f"b={TWO}"], [f"a={TWO}", f"b={ONE}"], [1, 2]),
        (["consul://db?dc=a", "consul://db?dc=b"], ["consul://db?dc=b"], [2]),
        ([ONE], [f"7000:{ONE}", ONE], [None, 1]),
    ],
)
def test_a_port_follows_the_name_that_was_given_or_else_the_target(before, after, expected):
    old, new = (named([*map(parse_forward, texts)]) for texts in (before, after))
    heirs = inherited(new, [KnownPort.of(spec, port) for port, spec in enumerate(old, 1)])
    assert [heirs[spec.name].port if spec.name in heirs else None for spec in new] == expected


def test_unnamed_targets_keep_the_ports_of_a_version_1_record_through_every_change(write_file, cli, ports, sshd):
    first = {ONE: free_port(), TWO: free_port()}
    write_file(s={"targets": [ONE, TWO]})
    with files_of("s").claim():
        stored = {"port6379": first[ONE], "port6379_6379": first[TWO]}
        with open(files_of("s").path("json"), "w") as file:
            json.dump({"version": 1, "gateway": sshd.address, "pid": None, "ports": stored}, file)
    assert ports("up", "-d") == first
    write_file(s={"targets": [TWO, ONE]})
    assert ports("restart", "s") == first
    write_file(s={"targets": [ONE, TWO]})
    assert ports("reload") == first
    write_file(s={"targets": [TWO]})
    assert (ports("reload"), is_listening(first[ONE])) == ({TWO: first[TWO]}, False)
    cli("remove", "s", "port6379")
    assert ports("add", "s", "127.0.0.13:6379")["127.0.0.13:6379"] not in first.values()
    assert ports("add", "s", ONE)[ONE] == first[ONE]
    write_file(s={"targets": [ONE, TWO]})
    assert (ports("restart", "s"), ports.warnings) == (first, [])


def test_a_forward_that_is_named_by_a_reload_keeps_its_port_from_then_on(write_file, ports):
    write_file(s={"targets": [ONE]})
    port = ports("up", "-d")[ONE]
    for target in (ONE, TWO):
        write_file(s={"targets": [f"port6379={target}"]})
        assert ports("reload") == {target: port}


def test_a_named_forward_that_leads_elsewhere_keeps_its_port_and_says_so_once(write_file, cli, ports, monkeypatch):
    write_file(s={"targets": ["db=127.0.0.1:${DBPORT:-7001}"]})
    with monkeypatch.context() as patch:
        patch.setenv("DBPORT", "7002")
        port = ports("up", "-d")["127.0.0.1:7002"]
    warning = f"warning: Port {port} of db now leads to another target than last time: 127.0.0.1:7001."
    for expected in ([warning], []):
        cli("down")
        assert (ports("up", "-d"), ports.warnings) == ({"127.0.0.1:7001": port}, expected)


def test_a_passing_run_neither_replaces_a_port_nor_has_it_replaced(write_file, cli, ports, echo, home):
    write_file(s={"targets": [f"db={echo.address}"]})
    with files_of("s").claim() as claim, claim.changing() as record:
        record.ports = {"db": (port := free_port())}
    with Running("run", "@s", "--", "sh", "-c", "touch began; until [ -e over ]; do sleep 0.05; done") as run:
        until((home / "began").exists)
        assert int(cli("run", "@s", "--", "echo", "{db.port}").stdout) != port
        assert ports("up", "-d")[echo.address] != port
        (home / "over").touch()
        assert run.wait() == 0
    ports("add", "s", ONE)
    cli("down")
    with socket.create_server(("127.0.0.1", port)):
        assert int(cli("run", "@s", "--", "echo", "{db.port}").stdout) != port
    assert (ports("up", "-d"), exchange(port)) == ({echo.address: port}, b"ping")


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_the_library_takes_no_port_that_a_record_remembers(sshd, echo, state_folder, worker):
    with library.open(sshd.address, echo.address, worker=worker, **sshd.settings) as tunnel:
        assert not state_folder.exists()
        state_folder.mkdir(parents=True)
        (state_folder / "damaged.json").write_text("[")
        remembered = [port for port in range(1024, 65536) if port % 16 > 1]
        (state_folder / "s.json").write_text(json.dumps({"ports": dict(enumerate(remembered))}, separators=",:"))
        assert not {tunnel.forward(echo.address).port for _ in range(8)} & set(remembered)


@pytest.fixture
def exported(cli, monkeypatch, home):
    """Give the entry an `env` table, start it, and do as `eval "$(tunnelkit env s)"` does."""

    def export(**table):
        with open(home / "tunnelkit.toml", "a") as file:
            file.write("[tunnels.s.env]\n" + "".join(f'{key} = "{value}"\n' for key, value in table.items()))
        assert cli("up", "-d").returncode == 0
        for name, value in json.loads(cli("env", "s", "--json").stdout).items():
            monkeypatch.setenv(name, value)

    return export


@pytest.mark.parametrize(
    ("target", "refused"),
    [
        ("db=${PGHOST:-127.0.0.1}:${PGPORT:-7001}", "PGPORT"),
        ("db=${PGHOST:-db.internal}:7001", "PGHOST"),
        ("db=FIXED:localhost:${PGPORT:-7001}", "PGPORT"),
        ("db=${PGPORT:-FIXED}:localhost:FIXED", None),
        ("db=${OTHER}:7001", None),
    ],
)
def test_what_env_has_set_never_becomes_the_destination(write_file, cli, exported, monkeypatch, target, refused):
    monkeypatch.setenv("OTHER", "127.0.0.1")
    write_file(s={"targets": [target.replace("FIXED", str(free_port()))]})
    exported(PGHOST="{db.host}", PGPORT="{db.port}", CONSUL_HTTP_ADDR="{db.address}")
    assert [cli(*words).returncode for words in (["up", "-d"], ["down"])] == [0, 0]
    for words in (["run", "@s", "--", "true"], ["up", "-d"], ["restart", "s"]):
        done = cli(*words)
        assert (done.returncode != 0, str(refused) in done.stderr) == (bool(refused), bool(refused)), done
    if refused:
        with pytest.raises(library.SettingsError, match=refused):
            library.open("@s")


def test_a_remembered_port_is_refused_in_a_variable_that_was_set_by_hand(write_file, cli, monkeypatch):
    write_file(s={"targets": ["db=${DB:-127.0.0.1:7001}"]})
    monkeypatch.setenv("DB", cli("run", "@s", "--", "echo", "{db.address}").stdout.strip())
    assert "its own address, because of DB," in cli("up", "-d").stderr


def test_the_consul_client_refuses_the_address_of_a_tunnel(write_file, cli, exported):
    write_file(s={"targets": [f"consul=127.0.0.1:{free_port()}"]})
    exported(CONSUL_HTTP_ADDR="{consul.http_url}")
    assert os.environ["CONSUL_HTTP_ADDR"].startswith("http://127.0.0.1:")
    assert [cli(*words).returncode for words in (["down"], ["up", "-d"])] == [0, 0]
    for words in (["consul", "--via", "@s", "kv", "put", "a", "b"], ["add", "s", "consul://db"]):
        done = cli(*words)
        assert (done.returncode, "CONSUL_HTTP_ADDR points at" in done.stderr) == (2, True), done
