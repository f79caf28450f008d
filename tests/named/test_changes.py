"""`add`, `remove` and `reload`."""

import json

import pytest

from tests.lab.command import TUNNELKIT
from tests.lab.keyboard import Keyboard
from tests.lab.target import dial, exchange
from tests.lab.waiting import free_port, until


async def greeter(reader, writer):
    writer.write(b"other")
    await reader.read()


def is_alive(sock):
    sock.sendall(b"x")
    return sock.recv(1) == b"x"


@pytest.fixture
def status(cli):
    return lambda: json.loads(cli("status", "work", "--json").stdout)


@pytest.fixture
def ports(status):
    return lambda: {forward["name"]: forward["port"] for forward in status()["forwards"]}


def test_add_and_remove_change_all_or_nothing(echo, write_file, cli, ports, stack, home, monkeypatch):
    write_file(work={"targets": [f"db={echo.address}"]})
    cli("up", "--detach")
    first = stack.enter_context(dial(ports()["db"]))
    for bad, code in (([f"{echo.port}:a:1"], 13), (["db=a:1"], 2), (["a"], 2), (["-R", f"{home}/missing/a:a:1"], 13)):
        assert (cli("add", "work", f"good={echo.address}", *bad).returncode, list(ports())) == (code, ["db"])

    (home / "below").mkdir()
    monkeypatch.chdir(home / "below")
    reverse = f"r=127.0.0.1:0:{echo.address}"
    done = cli("add", "@work", f"a={echo.address}", f"s=./s:{echo.address}", "-R", reverse, "-D", 0, "--json")
    assert [each["name"] for each in json.loads(done.stdout)["forwards"]] == ["db", "a", "s", "r", "socks"]
    added = ports()
    assert exchange(added["a"]) == exchange(home / "below/s") == exchange(added["r"]) == b"ping"
    monkeypatch.chdir(home)

    done = cli("remove", "work", "a", "sock")
    assert (done.returncode, "Did you mean socks?" in done.stderr, ports()) == (2, True, added)
    assert len(json.loads(cli("remove", "work", "a", "s", "r", "socks", "--json").stdout)["forwards"]) == 1
    with pytest.raises(ConnectionRefusedError):
        dial(added["a"])
    assert is_alive(first)
    cli("add", "work", f"a={echo.address}")
    assert ports()["a"] == added["a"]
    first.close()
    cli("remove", "work", "db")
    assert cli("run", "@work", "--", "true").returncode == 0


def test_reload_applies_only_the_difference(echo, make_target, write_file, cli, ports, stack, link):
    other, fixed, remote = make_target(greeter), free_port(), free_port()
    entry = {"gateway": link.address, "reverse": [f"back={remote}:{echo.address}"]}
    same = f"same={echo.address}"
    write_file(work=entry | {"targets": [same, f"moved={echo.address}", f"old={fixed}:{echo.address}"]})
    cli("up", "--detach", "-D", 0, "--target-timeout", 3)
    cli("add", "work", f"extra={echo.address}")
    before = ports()
    first = stack.enter_context(dial(before["same"]))

    entry["reverse"] = [f"back={remote}:{other.address}"]
    write_file(work=entry | {"targets": [same, f"moved={other.address}", f"new={fixed}:{other.address}"]})
    done = cli("reload")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        f"work: added new, 127.0.0.1:{fixed} -> {other.address}",
        f"work: changed moved, 127.0.0.1:{before['moved']} -> {other.address}",
        f"work: changed back, 127.0.0.1:{remote} -> {other.address}",
        "work: removed old",
        "work: removed extra",
        "work: kept same, socks",
    ]
    assert exchange(before["moved"]) == exchange(fixed) == exchange(remote) == b"other"
    assert (is_alive(first), link.accepted, cli("reload", "work").stdout) == (True, 1, "work: nothing changed\n")
    assert cli("up", "--detach", "-D", 0, "--target-timeout", 3).returncode == 0


def test_a_reload_that_fails_changes_nothing(
    sshd, echo, make_target, write_file, cli, ports, status, stack, link, home
):
    remote = free_port()
    entry = {"targets": [f"db={echo.address}"], "reverse": [f"back={remote}:{echo.address}"]}
    write_file(work=entry)
    cli("up", "--detach")
    before, moved = ports(), f"db={make_target(greeter).address}"
    first = stack.enter_context(dial(before["db"]))
    taken = [moved, f"{echo.port}:a:1"]
    cases = [
        ({"targest": []}, 2, "Did you mean targets"),
        ({"targets": taken}, 13, "already in use"),
        ({"targets": taken, "gateway": link.address}, 13, "already in use"),
        ({"targets": [moved], "gateway": f"me@127.0.0.1:{free_port()}"}, 10, "refused"),
        ({"targets": [moved], "user": "nobody-at-all"}, 12, "rejected"),
        # These two are found only after listeners have been stopped for their successors.
        ({"targets": [moved, f"twice={before['db']}:a:1"]}, 13, "already in use"),
        ({"reverse": [f"back={remote}:a:1", f"twice={remote}:a:2"]}, 13, "will not listen"),
    ]
    for change, code, cause in cases:
        write_file(work=entry | change)
        done = cli("reload")
        assert (done.returncode, done.stdout, cause in done.stderr) == (code, "", True), done
        until(lambda: status()["ready"])
        assert (ports(), exchange(before["db"]), exchange(remote), is_alive(first)) == (before, b"ping", b"ping", True)
    (home / "tunnelkit.toml").write_text("[tunnels.work")
    assert cli("reload").returncode == cli("reload", "work").returncode == 2
    assert (status()["gateway"], status()["reconnects"], link.accepted) == (sshd.address, 0, 0)


def test_a_new_gateway_gets_a_link_behind_the_same_ports(
    make_sshd, echo, write_file, cli, ports, status, stack, link, home
):
    (home / "banner").write_text("Approve this login.\n")
    new, remote = make_sshd(f"Banner {home}/banner"), free_port()
    entry = {"targets": [f"db={echo.address}"], "reverse": [f"back={remote}:{echo.address}"]}
    write_file(work=entry | {"gateway": link.address})
    cli("up", "--detach")
    before = ports()
    first = stack.enter_context(dial(before["db"]))
    assert is_alive(first)

    write_file(work=entry | {"gateway": new.address, **new.settings, "known_hosts": "new_hosts"})
    with Keyboard(TUNNELKIT, "reload") as terminal:  # The background tunnel asks whoever reloads it.
        terminal.answer("Trust it?", "yes\n")
        terminal.expect("Approve this login.")
        assert terminal.wait() == 0 and f"new link through {new.address}" in terminal.screen
    until(lambda: status()["ready"])
    assert (ports(), exchange(before["db"]), exchange(remote), is_alive(first)) == (before, b"ping", b"ping", True)
    links = {each["gateway"]: each["state"] for each in status()["links"]}
    assert (links, status()["failovers"]) == ({link.address: "draining", new.address: "up"}, 0)

    new.restart()
    until(lambda: new.count("Accepted publickey") == 2)
    assert (exchange(before["db"]), link.accepted) == (b"ping", 1)


def test_a_reload_cures_a_tunnel_whose_gateway_is_gone(sshd, echo, write_file, cli, ports, status, link):
    write_file(work={"gateway": link.address, "targets": [f"db={echo.address}"]})
    cli("up", "--detach")
    link.take_down()
    until(lambda: status()["down_since"])
    write_file(work={"targets": [f"db={echo.address}"]})
    assert json.loads(cli("reload", "--json").stdout)["changes"]["new_link"] is True
    assert (exchange(ports()["db"]), status()["down_since"]) == (b"ping", None)


def test_what_cannot_be_reloaded_is_named(echo, write_file, cli, ports):
    write_file(work={"targets": [f"db={echo.address}"]})
    assert "No tunnel of tunnelkit.toml is running" in cli("reload").stderr
    cli("up", "--detach")
    write_file(work={"targets": [f"new={echo.address}"], "allow": "10.0.0.0/8", "hold": 1, "drain": 1})
    for said in ("applied drain", "nothing changed"):
        done = cli("reload")
        assert (done.returncode, said in done.stdout, "cannot change hold, allow" in done.stderr) == (1, True, True)
    assert list(ports()) == ["new"]
    write_file(other={})
    assert "work is no longer in the file" in cli("reload").stderr


def test_what_was_typed_at_the_start_outlasts_a_reload(echo, write_file, cli, ports, home, monkeypatch):
    write_file(work={"targets": [f"db={echo.address}"], "on_demand": True})
    monkeypatch.setenv("TUNNELKIT_SOCKS", "0")
    cli("open", "@work", f"typed={echo.address}", "--detach")
    monkeypatch.delenv("TUNNELKIT_SOCKS")
    write_file(work={"targets": [f"db={echo.address}"], "on_demand": True, "keepalive": 5})
    assert cli("reload").stdout.splitlines()[1:] == ["work: applied keepalive", "work: kept db, typed, socks"]
    assert exchange(ports()["typed"]) == b"ping"
    assert cli("run", "@work", "--", "true").returncode == 0


def test_with_resume_a_connection_stays_with_the_old_gateway(make_sshd, echo, write_file, cli, ports, stack, link):
    new, entry = make_sshd(), {"targets": [f"db={echo.address}"], "resume": True, "links": 2}
    write_file(work=entry | {"gateway": link.address})
    cli("up", "--detach")
    with dial(ports()["db"]) as first:
        assert is_alive(first)
        write_file(work=entry | {"gateway": new.address, **new.settings})
        assert cli("reload").returncode == 0
        link.cut()
        assert (is_alive(first), exchange(ports()["db"])) == (True, b"ping")
        until(lambda: new.count("Accepted publickey") == 2)
    cli("close", "work")
