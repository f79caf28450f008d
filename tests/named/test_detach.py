"""`open --detach`, and the life of a named tunnel."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import shutil
import signal
import socket
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import tunnelkit as library
from tests.lab.command import TUNNELKIT, Running, tunnelkit
from tests.lab.keyboard import CTRL_C, Keyboard
from tests.lab.named import close_tunnel, files_of, status_of
from tests.lab.processes import started_with, state, visible
from tests.lab.programs import need
from tests.lab.sshd import make_key
from tests.lab.target import dial, exchange
from tests.lab.waiting import eventually, free_port, until
from tunnelkit.config.sources import make_plan
from tunnelkit.errors import AuthError, GatewayError, ListenError, SettingsError, TargetError
from tunnelkit.named import registry
from tunnelkit.named.derived import derived_name


@pytest.fixture
def opening(sshd, echo):
    return ["open", sshd.address, f"db={echo.address}", *sshd.flags, "--detach", "--json"]


def backgrounds(home):
    return started_with(home, "tunnelkit.named.background")


async def test_a_client_that_connects_the_instant_it_returns_is_served(background, opening):
    """All starts but the first call what the command calls, to spare its start-up."""
    for turn in range(6):
        if turn:
            port = (await background()).forwards[0].port
        else:
            port = json.loads(tunnelkit(*opening, "--name", "db").stdout)["forwards"][0]["port"]
        assert exchange(port) == b"ping"
        await close_tunnel("db")


def test_ten_racing_starts_give_one_process_and_one_login(sshd, link, echo, home, stack):
    arguments = ["open", link.address, echo.address, *sshd.flags, "--detach", "--json"]
    starts = [stack.enter_context(Running(*arguments)) for _ in range(10)]
    found = {(status["name"], status["pid"], status["forwards"][0]["port"]) for status in map(Running.ready, starts)}
    assert [start.wait() for start in starts] == [0] * 10
    [(name, pid, port)] = found
    assert (backgrounds(home), link.accepted, exchange(port)) == ([pid], 1, b"ping")
    assert name.startswith("127-0-0-1-")


def test_it_holds_none_of_the_callers_streams_and_shows_no_secret(sshd, echo, state_folder):
    key, (extra, theirs) = sshd.key.read_text(), os.pipe()
    done = tunnelkit(  # this returns only once stdout and stderr are at their end
        *("open", sshd.address, f"db={echo.address}", *sshd.flags[2:], "--detach", "--name", "db", "-vv"),
        env={"TUNNELKIT_KEY": key, "TUNNELKIT_PASSWORD": "hunter2"},
        pass_fds=[theirs],
    )
    os.close(theirs)
    with open(extra) as pipe:
        assert pipe.read() == ""
    record = json.loads((state_folder / "db.json").read_text())
    pid, port = record["pid"], record["ports"]["db"]
    assert len(record.pop("destination")) == 64
    assert record.pop("targets") == {"db": [hashlib.sha256(echo.address.encode()).hexdigest()[:16], True]}
    assert record == {
        "version": 2,
        "gateway": sshd.address,
        "pid": pid,
        "ports": {"db": port},
        "file": None,
        "exit_code": 0,
    }
    assert done.stdout.split() == ["db", f"127.0.0.1:{port}", "->", echo.address]
    assert [os.readlink(f"/proc/{pid}/fd/{number}") for number in range(3)] == [os.devnull] * 3
    assert os.getsid(pid) == pid

    seen = visible(pid) + done.stderr + "".join(path.read_text() for path in state_folder.iterdir() if path.is_file())
    assert "hunter2" not in seen
    assert key.splitlines()[2] not in seen
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (state_folder, state_folder / "db.sock")]
    assert modes == [0o700, 0o600]


def test_a_failure_is_told_once_with_its_own_exit_code(sshd, home, cli):
    done = cli("open", f"me@127.0.0.1:{free_port()}", "db:1", *sshd.flags, "--detach", "--name", "db")
    assert (done.returncode, done.stdout, done.stderr.count("error:")) == (10, "", 1)
    assert backgrounds(home) == []
    assert "refused" in cli("logs", "db").stdout


async def test_each_kind_of_failure_comes_back_as_itself(background, sshd, echo, home):
    for error, targets, settings in [
        (AuthError, [], {"key": sshd.host_key}),
        (ListenError, [f"{echo.port}:{echo.address}"], {}),
        (TargetError, [f"127.0.0.1:{free_port()}"], {"check": True}),
    ]:
        with pytest.raises(error):
            await background("db", *targets, **settings)
        assert backgrounds(home) == []


def test_prompts_come_before_detaching(sshd, echo, home):
    key = shutil.copy(sshd.key, home / "locked")
    subprocess.run([need("ssh-keygen"), "-qp", "-a", "1", "-P", "", "-N", "hunter2", "-f", key], check=True)
    command = [TUNNELKIT, "open", sshd.address, echo.address, "-F", "none", "-i", key, "--detach", "--name", "db"]
    with Keyboard(*command) as terminal:
        terminal.expect("assphrase")
        terminal.type(CTRL_C)
        assert (terminal.wait(), terminal.echoes, backgrounds(home)) == (130, True, [])
        assert "Traceback" not in terminal.screen
    with Keyboard(*command) as terminal:
        terminal.expect("assphrase")
        terminal.type("hunter2\n")
        terminal.expect("SHA256:")
        terminal.type("yes\n")
        assert terminal.wait() == 0
        assert "hunter2" not in terminal.screen
    [port] = files_of("db").read().ports.values()
    assert exchange(port) == b"ping"  # with the terminal gone


def test_a_start_that_is_killed_leaves_nothing(sshd, link, home):
    link.freeze()
    with Running("open", link.address, *sshd.flags, "--connect-timeout", "1h", "--detach"):
        until(lambda: link.accepted)
    until(lambda: not backgrounds(home), "the background process to end")


async def test_a_tunnel_can_be_closed_while_it_connects(background, link):
    link.freeze()
    start = asyncio.create_task(background(gateway=link.address))
    await eventually(lambda: link.accepted)
    assert (await status_of("db")).state == "connecting"
    await close_tunnel("db")
    with pytest.raises(GatewayError, match="closed before it was ready"):
        await start


async def test_the_same_name_with_other_settings_is_an_error(background, caplog):
    first = await background()
    assert (await background(password="only for a login")).pid == first.pid
    caplog.set_level(logging.INFO, "tunnelkit")
    assert ((await background(hold=1)).pid, "keeps its own hold" in caplog.text) == (first.pid, True)
    with pytest.raises(SettingsError, match="other settings: targets"):
        await background("db", "127.0.0.1:1", hold=1)
    assert exchange(first.forwards[0].port) == b"ping"


async def test_ports_are_remembered_and_one_that_is_taken_is_replaced(background, echo, caplog):
    # Ports from below the kernel's range, so that no other test's client takes one in between.
    wanted = {"a": free_port(), "b": free_port()}
    with files_of("db").claim() as claim, claim.changing() as record:
        record.ports = dict(wanted)

    async def ports():
        status = await background("db", f"a={echo.address}", f"b={echo.address}")
        await close_tunnel("db")
        return {forward.name: forward.port for forward in status.forwards}

    assert await ports() == await ports() == wanted
    with socket.create_server(("127.0.0.1", wanted["b"])):
        moved = await ports()
    assert (moved["a"], moved["b"] != wanted["b"]) == (wanted["a"], True)
    assert f"Port {wanted['b']}, which b had last time, is taken" in caplog.text
    assert files_of("db").read().ports == moved


async def test_a_typed_port_is_not_remembered(background, echo):
    await background("db", f"a={free_port()}:{echo.address}", f"b={echo.address}")
    assert list(files_of("db").read().ports) == ["b"]


async def test_an_idle_tunnel_closes_itself_but_not_under_a_client_or_a_borrower(background, state_folder):
    async with contextlib.AsyncExitStack() as held:
        used = await background("used", idle_timeout=2)
        client = held.enter_context(dial(used.forwards[0].port))
        lent = await background("lent", idle_timeout=2)
        await held.enter_async_context(library.attach("lent"))
        idle = await background("idle", idle_timeout=2)  # the last to start, and the first to go
        await eventually(lambda: not state(idle.pid))
        client.sendall(b"x")
        assert (client.recv(1), (await status_of("lent")).state) == (b"x", "up")
    await eventually(lambda: not state(used.pid) and not state(lent.pid))
    assert "nothing has used the tunnel" in (state_folder / "idle.log").read_text()
    assert files_of("idle").read().pid is None


async def test_it_reconnects_by_itself_and_ends_cleanly_on_sigterm(background, link, state_folder):
    status = await background(gateway=link.address)
    link.cut()
    await eventually(lambda: link.accepted == 2)
    assert exchange(status.forwards[0].port) == b"ping"
    os.kill(status.pid, signal.SIGTERM)
    await eventually(lambda: not state(status.pid))
    assert (files_of("db").read().pid, (state_folder / "db.sock").exists()) == (None, False)


async def test_a_borrower_is_told_of_an_outage_and_the_log_of_a_failure(background, make_sshd, home, state_folder):
    sshd = make_sshd()
    request = sshd.settings | {"gateway": sshd.address, "hold": 0.2}
    status = await background(**request)
    sshd.stop()
    await eventually(lambda: "warning" in (state_folder / "db.log").read_text())
    with pytest.raises(GatewayError, match="running but not ready"):
        await background(**request)
    sshd.host_key = make_key(home / "new_host_key")
    sshd.start()
    await eventually(lambda: not state(status.pid))
    assert "host key" in (state_folder / "db.log").read_text().partition("error:")[2]


async def test_a_state_folder_may_be_too_deep_for_a_socket_address(background, home, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(home / ("deep" * 40)))
    status = await background("n" * 48)
    assert [found.pid for found in registry.statuses()] == [status.pid]
    await close_tunnel("n" * 48)
    assert not list(Path(files_of("n").folder).glob("*.sock"))


def test_a_derived_name_follows_the_request_but_no_secret():
    def name(*targets, **settings):
        return derived_name(make_plan("me@Jump.example:22", targets, settings))

    assert name("db:1") == name("db:1", password="hunter2")
    assert len({name("db:1"), name("db:2"), name("db:1", hold=1), name("db:1", key="/id")}) == 4
    assert name().startswith("jump-example-")
    assert derived_name(replace(make_plan("gw"), gateways=("[::]",))).startswith("tunnel-")


async def test_a_process_whose_folder_was_deleted_leaves_its_successors_files_alone(background, state_folder):
    old = await background()
    shutil.rmtree(state_folder)
    new = await background()
    before = {path.name: path.is_socket() or path.read_bytes() for path in state_folder.glob("db.*")}
    os.kill(old.pid, signal.SIGTERM)
    await eventually(lambda: not state(old.pid))
    assert {path.name: path.is_socket() or path.read_bytes() for path in state_folder.glob("db.*")} == before
    assert (await status_of("db")).pid == files_of("db").read().pid == new.pid


def test_only_a_tunnel_with_neither_forwards_nor_routes_is_said_to_lead_nowhere(write_file, cli):
    write_file(bare={}, routed={"route": ["*.internal"]})
    assert "leads nowhere" in cli("up", "-d", "bare").stderr
    assert "leads nowhere" not in cli("up", "-d", "routed").stderr


def test_routes_that_nothing_would_apply_are_pointed_out(opening, cli):
    advice = "Routes apply only to a command that `tunnelkit run` starts"
    assert advice in cli(*opening, "--route", "*.internal").stderr
    assert advice not in cli(*opening, "--route", "*.internal", "-D", "0").stderr
