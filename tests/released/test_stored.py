"""What the first release stored, and the tunnels that it left running."""

import json
import socket
from unittest.mock import ANY

import pytest

import tunnelkit
from tests.lab.processes import command_line, state
from tests.lab.target import exchange
from tests.lab.waiting import PATIENCE, free_port, until
from tunnelkit import SettingsError, Status
from tunnelkit.config.sources import make_plan
from tunnelkit.service.detach import derived_name
from tunnelkit.service.wanted import SameAs
from tunnelkit_cli import terraform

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
    assert derived_name(terraform.plan_for({"gateway": gateway, "target": targets[0], **settings})) == of_terraform


def test_a_record_is_read_and_written_as_released(sshd, echo, cli, state_folder):
    record = {"version": 1, "gateway": sshd.address, "pid": None, "ports": {"db": free_port(), "gone": 1}}
    state_folder.mkdir(parents=True)
    (state_folder / "db.json").write_text(json.dumps(record))
    done = cli("open", sshd.address, f"db={echo.address}", *sshd.flags, "--detach", "--name", "db", "--json")
    assert exchange(record["ports"]["db"]) == b"ping"
    assert json.loads((state_folder / "db.json").read_text()) == record | {"pid": json.loads(done.stdout)["pid"]}


def test_the_control_messages(sshd, echo, cli, state_folder):
    def call(name, *arguments):
        request = json.dumps({"v": 1, "id": 7, "call": name, "args": arguments}).encode()
        control.sendall(len(request).to_bytes(4) + request)
        reply = json.loads(replies.read(int.from_bytes(replies.read(4))))
        assert (reply.pop("v"), reply.pop("id")) == (1, 7)
        return reply

    done = cli("open", sshd.address, f"db={echo.address}", *sshd.flags, "--detach", "--name", "db", "--json")
    status = json.loads(done.stdout)
    status |= {"$type": "Status", "forwards": [status["forwards"][0] | {"$type": "ForwardStatus"}]}
    status["links"] = [link | {"round_trip_ms": ANY} for link in status["links"]]
    other = {"gateway": "other", "forwards": [], "settings": {"hold": 1.0, "origins": {}}, "name": "db"}
    with socket.socket(socket.AF_UNIX) as control, control.makefile("rb") as replies:
        control.settimeout(PATIENCE)
        control.connect(str(state_folder / "db.sock"))
        assert call("status") == call("borrow", None, []) == {"result": status}
        refusal = call("borrow", other, ["hold"])["error"]
        assert (refusal["$error"], refusal["reason"]) == ("SettingsError", None)
        assert "gateway, forwards" in refusal["message"] and "hold" not in refusal["message"]
        assert call("unheard of")["error"]["$error"] == "TunnelError"
        control.sendall((len(closing := b'{"v": 1, "id": 8, "call": "close", "args": []}')).to_bytes(4) + closing)
        replies.read()
    until(lambda: not state(status["pid"]))


@pytest.mark.parametrize("started_by", ["the first release", "this one"])
def test_either_release_lists_reuses_borrows_and_closes_the_others_tunnel(
    started_by, first_release, cli, sshd, link, echo, write_file
):
    starter, user = (first_release, cli) if started_by == "the first release" else (cli, first_release)
    opening = ["open", link.address, f"db={echo.address}", *sshd.flags, "--hold", "1m", "--detach", "--json"]
    started = json.loads(starter(*opening).stdout)
    name, pid, port = started["name"], started["pid"], started["forwards"][0]["port"]
    assert "tunnelkit.service.background" in command_line(pid)

    assert [tunnel["pid"] for tunnel in json.loads(user("ls", "--json").stdout)] == [pid]
    assert json.loads(user(*opening).stdout)["pid"] == pid
    assert "other settings: drain" in user(*opening, "--name", name, "--drain", "1").stderr
    write_file(**{name: {"gateway": link.address, "targets": [f"db={echo.address}"]}})
    assert user("run", f"@{name}", "--", "echo", "{db.port}").stdout == f"{port}\n"
    assert (exchange(port), link.accepted) == (b"ping", 1)

    assert user("close", name).returncode == 0
    until(lambda: not state(pid))
    again = user(*opening)
    # Another test's client may have been given that port meanwhile.
    assert json.loads(again.stdout)["forwards"][0]["port"] == port or f"Port {port}, which db had" in again.stderr


def test_a_tunnel_that_cannot_say_where_it_is_from_is_borrowed_with_a_warning(
    first_release, cli, echo, write_file, monkeypatch
):
    write_file(db={"targets": ["db=${DB}"]})
    monkeypatch.setenv("DB", echo.address)
    assert first_release("up", "--detach").returncode == 0
    monkeypatch.delenv("DB")
    done = cli("run", "@db", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "warning" in done.stderr and "needs the variable DB" in done.stderr


def test_a_setting_that_the_running_release_does_not_know_is_a_difference():
    status = Status("db", "gw", 1, "up", [], True, None, 0, 0, 0, 0, 0, {})
    older = {"file": None, "settings": ["drain"]}
    assert SameAs(make_plan("gw", (), {"drain": 1})).terms(status, older).plan
    with pytest.raises(SettingsError, match="other settings: hold"):
        SameAs(make_plan("gw", (), {"drain": 1, "hold": 30})).terms(status, older)


def test_a_tunnel_that_cannot_lend_its_link_means_a_login_of_our_own(first_release, cli, link, echo, write_file):
    write_file(db={"gateway": link.address, "targets": [f"db={echo.address}"]})
    assert first_release("up", "--detach").returncode == 0
    assert (cli("remote", "@db", "--", "echo", "ran").stdout, link.accepted) == ("ran\n", 2)
    assert (cli("run", "--proxy", "@db", "--", "echo", "ran").stdout, link.accepted) == ("ran\n", 3)
    assert "older release" in cli("add", "db", "a:1").stderr and "older release" in cli("reload", "db").stderr
    with tunnelkit.attach("db") as tunnel:
        assert (exchange(tunnel.port), link.accepted) == (b"ping", 3)
        assert f"export TUNNEL_DB_PORT={tunnel.port}\n" in cli("env", "db").stdout
