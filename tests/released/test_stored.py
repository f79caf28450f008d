"""What earlier releases stored, and the tunnels that they left running. stored/ has files that each of them wrote."""

import asyncio
import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest

from tests.lab.processes import state
from tests.lab.target import dial, exchange
from tests.lab.waiting import free_port, until
from tunnelkit.config.sources import make_plan
from tunnelkit.named.derived import derived_name, destination_of
from tunnelkit.named.request import resolved
from tunnelkit.named.state import Identity, StateFiles
from tunnelkit_cli import terraform

STORED = Path(__file__).with_name("stored")
PIN = "SHA256:" + "a" * 43
EVERY_SETTING = {
    **{"user": "ann", "port": "2222", "jump": "a,b", "ssh_config": "/etc/c", "ssh_option": "Compression=yes"},
    **{"key": "/keys/id", "known_hosts": "/hosts", "host_key_policy": "strict", "host_key": PIN},
    **{"forward_agent": "yes", "forward_agent_keys": PIN, "connect_timeout": "5s", "connect_retries": "2"},
    **{"target_timeout": "3", "keepalive": "0", "hold": "2m", "drain": "1", "idle_timeout": "1h", "bind": "::1"},
    **{"allow": "10.0.0.0/8", "reverse": "8080:localhost:3000", "socks": "1080", "max_connections": "5"},
    **{"window_budget": "1M", "check": "no"},
}


@pytest.mark.parametrize(
    ("gateway", "targets", "settings", "detached", "of_terraform"),
    [
        ("jumpbox", ["consul:8500"], {}, "jumpbox-8fcfc57a", "jumpbox-c0f1796e"),
        (
            "me@Jump.example:22",
            ["db=5432:db:5432", "/run/a.sock:/run/b.sock"],
            {"hold": "30"},
            "jump-example-1d0d6b46",
            "jump-example-7ad60965",
        ),
        ("[::1]", ["0:db:1"], {}, "1-4d1d258a", "1-2c6061a7"),
        ("gw", ["db:1"], EVERY_SETTING, "gw-076878e4", "gw-076878e4"),
    ],
)
def test_derived_names_never_change(gateway, targets, settings, detached, of_terraform):
    """The name leads to the remembered ports."""
    assert derived_name(make_plan(gateway, targets, settings | {"password": "never part of it"})) == detached
    assert (
        derived_name(terraform.request_for({"gateway": gateway, "target": targets[0], **settings}).plan())
        == of_terraform
    )


def test_the_digests_in_a_record_never_change():
    """The first finds a project's files, and the second says whether a derived name keeps its ports."""
    assert StateFiles(Identity.of("db", "/srv/a/tunnelkit.toml")).path("json").endswith("/db@fb17b1cffd6ba627.json")
    plan = make_plan("me@gw:22", ["consul://db"], {"ssh_config": "none"}, environ={"CONSUL_HTTP_ADDR": "a:8500"})
    assert destination_of(asyncio.run(resolved(plan)))[:16] == "c99564a05287c325"


@pytest.fixture(params=sorted(folder.name for folder in STORED.iterdir()))
def release(request):
    """The folder of the files that one release wrote for a tunnel `staging` with a forward `db`."""
    return STORED / request.param


@pytest.fixture
def store(release, sshd, state_folder):
    """Put those files in place under a name, with the lab's gateway and a port that is free here. Return that port."""

    def put(name, gateway=sshd.address):
        state_folder.mkdir(parents=True, exist_ok=True)
        for path in release.glob("staging.*"):
            shutil.copy(path, state_folder / f"{name}{path.suffix}")
        record = json.loads((release / "staging.json").read_text())
        record |= {"gateway": gateway, "ports": {"db": (port := free_port())}}
        (state_folder / f"{name}.json").write_text(json.dumps(record))
        return port

    return put


def port_of(done):
    assert done.returncode == 0, done
    return json.loads(done.stdout)["forwards"][0]["port"]


@pytest.mark.parametrize("kind", ["entry", "--name", "derived"])
def test_a_remembered_port_is_the_same_after_the_upgrade(store, kind, sshd, echo, write_file, cli):
    target = f"db={echo.address}"
    name, start = "staging", ["open", sshd.address, target, *sshd.flags]
    if kind == "entry":
        write_file(staging={"targets": [target]})
        start = ["up"]
    elif kind == "--name":
        start += ["--name", name]
    else:
        name = derived_name(make_plan(sshd.address, [target], sshd.settings))
    port = store(name)
    first = cli(*start, "-d", "--json", "--quiet")
    assert (port_of(first), exchange(port), "has taken over" in first.stderr) == (port, b"ping", kind == "entry")
    assert cli("close", name).returncode == 0
    again = cli(*start, "-d", "--json")
    assert (port_of(again), json.loads(again.stdout)["name"], "warning" in again.stderr) == (port, name, False)


def test_only_one_entry_of_its_name_and_gateway_takes_a_record_over(store, link, echo, write_file, cli, home):
    def port_in(project, **entry):
        write_file(staging={"targets": [f"db={echo.address}"], **entry})
        return int(cli("run", "@staging", "-f", (home / "tunnelkit.toml").rename(project), *show).stdout)

    show, port = ["--", "echo", "{db.port}"], store("staging")
    assert port_in("elsewhere.toml", gateway=link.address) != port
    assert port_in("first.toml") == port
    assert port_in("second.toml") != port
    assert port_in("first.toml") == port


def test_an_ended_tunnel_is_listed_and_its_files_are_left_as_they_were(store, release, state_folder, cli):
    store("staging", "jumpbox")
    before = (state_folder / "staging.json").read_text()
    (ended,) = json.loads(cli("ls", "--all", "--json").stdout)
    why = (release / "staging.end").read_text().strip() if (release / "staging.end").exists() else ANY
    assert (ended["name"], ended["gateway"], ended["file"], ended["reason"]) == ("staging", "jumpbox", None, why)
    assert (state_folder / "staging.json").read_text() == before


def test_a_tunnel_that_an_earlier_release_runs_is_only_listed_and_closed(
    store, release, echo, write_file, make_target, state_folder, cli, stack
):
    async def answer_as_released(reader, writer):
        while True:
            call = json.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
            calls.add((call["call"], *call["args"]))
            if call["call"] == "close":
                return
            reply = json.dumps(json.loads((release / "status-message.json").read_text()) | {"id": call["id"]})
            writer.write(len(reply).to_bytes(4) + reply.encode())

    calls = set()
    store("staging")
    stack.enter_context(StateFiles(Identity("staging")).claim())
    make_target(answer_as_released, state_folder / "staging.sock")
    write_file(staging={"targets": [f"db={echo.address}"]})
    assert cli("ls").stdout.splitlines()[1].split()[:2] == ["staging", "up"]
    assert cli("status", "staging").stdout.startswith("staging: up")
    for arguments in (["up", "-d"], ["run", "@staging", "--", "true"], ["env", "staging"], ["add", "staging", "a:1"]):
        done = cli(*arguments)
        assert done.returncode and "`tunnelkit close --all`" in done.stderr and done.stderr.count("\n") == 1, done
    assert calls == {("status",)}
    assert json.loads(cli("close", "--all", "--json").stdout) == ["staging"]
    assert calls == {("status",), ("close",)}


def test_an_earlier_release_can_list_and_close_a_tunnel_and_no_more(sshd, echo, cli, state_folder, release):
    def call(name):
        request = json.dumps({"v": 1, "id": 7, "call": name, "args": []}).encode()
        control.sendall(len(request).to_bytes(4) + request)
        return json.loads(replies.read(int.from_bytes(replies.read(4))))

    cli("open", sshd.address, f"db={echo.address}", *sshd.flags, "--detach", "--name", "db")
    released = json.loads((release / "status-message.json").read_text())["result"]
    with dial(state_folder / "db.sock") as control, control.makefile("rb") as replies:
        status = call("status")["result"]
        assert set(status) >= set(released) and set(status["forwards"][0]) >= set(released["forwards"][0])
        assert "another release" in call("borrow")["error"]["message"]
        call("close")
    until(lambda: not state(status["pid"]))
