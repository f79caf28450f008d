"""`ls`, `status`, `logs` and `close`, and the state behind them."""

import asyncio
import json
import logging
import os
import signal
import subprocess
from unittest.mock import ANY

import pytest

from tests.lab.command import TUNNELKIT, Running, tunnelkit
from tests.lab.keyboard import CTRL_C, Keyboard
from tests.lab.named import close_tunnel, files_of, status_of
from tests.lab.processes import state
from tests.lab.target import dial, exchange
from tests.lab.waiting import eventually, until
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.named import log_file, registry
from tunnelkit.named.state import Identity, NoStateFolder, Record, known_identities


async def test_ls_status_logs_and_close(background, sshd, echo, cli):
    db, _ = await asyncio.gather(background("db"), background("web"))
    address = db.forwards[0].address
    assert exchange(address, bytes(2000)) == bytes(2000)
    await eventually(lambda: not echo.open)

    header, first, second = (line.split() for line in cli("ls").stdout.splitlines())
    assert header == ["NAME", "STATE", "GATEWAY", "FORWARD", "ADDRESS", "TARGET", "OPEN", "SENT", "RECEIVED", "FILE"]
    assert (first, second[0]) == (
        ["db", "up", sshd.address, "db", address, echo.address, "0", "2kB", "2kB", "-"],
        "web",
    )
    status = json.loads(cli("status", "db", "--json").stdout)
    assert (status["pid"], status["state"], status["forwards"][0]["bytes_sent"]) == (db.pid, "up", 2000)
    assert json.loads(cli("ls", "--json").stdout)[0] == status
    assert cli("status", "@db").stdout.startswith(f"db: up, through {sshd.address}; pid {db.pid}")

    assert cli("close", "db").returncode == 0
    with pytest.raises(ConnectionRefusedError):
        dial(address)
    assert [found.name for found in registry.statuses()] == ["web"]
    assert len(cli("logs", "db", "-n", "1").stdout.splitlines()) == 1
    assert json.loads(cli("close", "--all", "--json").stdout) == ["web"]
    assert registry.statuses() == []


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["ls"], 0, "No tunnel is running"),
        (["close", "ended"], 0, "was not running"),
        (["status", "ended"], 1, "is not running"),
        (["close", "endde"], 2, "Did you mean ended?"),
        (["logs", "../ended"], 2, "Bad tunnel name"),
        (["close"], 2, "--all"),
    ],
)
def test_a_tunnel_that_has_ended_is_not_a_typo(arguments, code, message, cli):
    write_record("ended")
    done = cli(*arguments)
    assert (done.returncode, done.stdout, message in done.stderr) == (code, "", True)


async def test_watch_shows_connections_and_rates_as_they_change(background, link):
    status = await background(gateway=link.address)
    with Keyboard(TUNNELKIT, "ls", "--watch") as terminal, dial(status.forwards[0].port) as client:
        terminal.expect("0B/s")
        client.sendall(bytes(100_000))
        assert terminal.expect("kB/s").split()[-2] == "1"
        link.take_down()
        terminal.expect("reconnecting")
        terminal.type(CTRL_C)
        assert terminal.wait() == 130
        assert terminal.screen.rindex("\x1b[?25h") > terminal.screen.rindex("\x1b[?25l")  # the cursor is back


async def test_a_named_tunnel_in_the_foreground_is_managed_alike(sshd, echo):
    arguments = ["open", sshd.address, echo.address, *sshd.flags, "--name", "db", "--json"]
    with Running(*arguments) as process:
        assert process.ready()["pid"] == (await status_of("db")).pid
        second = tunnelkit(*arguments)
        assert (second.returncode, "already running" in second.stderr) == (2, True)
        await close_tunnel("db")
        assert process.wait() == 0


async def test_close_lets_an_open_connection_finish(background, echo, state_folder):
    status = await background(drain=60)
    with dial(status.forwards[0].port) as client:
        await eventually(lambda: echo.open)
        closing = asyncio.create_task(close_tunnel("db"))
        while (await status_of("db")).ready:
            pass
        client.sendall(b"x")
        assert (client.recv(1), closing.done()) == (b"x", False)
    await closing
    os.close(files_of("db").claim().descriptor)


async def test_after_kill_9_the_record_is_noticed_once_and_the_name_is_free(background, caplog):
    first = await background()
    os.kill(first.pid, signal.SIGKILL)
    await eventually(lambda: not os.path.exists(f"/proc/{first.pid}"))
    assert registry.statuses() == registry.statuses() == []
    assert caplog.text.count("it was killed") == 1
    assert files_of("db").read() == Record(
        first.gateway, None, {"db": first.forwards[0].port}, destination=ANY, targets=ANY
    )
    assert exchange((await background()).forwards[0].port) == b"ping"


async def test_a_recycled_pid_is_never_signalled(background, stack, cli):
    stranger = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    write_record("db", pid=stranger.pid)
    with files_of("db").claim() as claim:
        claim.listen().close()  # as a reboot leaves it
    done = cli("close", "db")
    assert (done.returncode, "machine restarted" in done.stderr) == (0, True)
    write_record("db", pid=stranger.pid)
    assert (await background()).pid != stranger.pid
    assert stranger.poll() is None


async def test_a_stopped_tunnel_does_not_hang_the_others_and_garbage_does_not_harm_one(background, monkeypatch):
    status = await background()
    for garbage in (b"GET / HTTP/1.0\r\n\r\n", b"\0\0\0\2[]", b'\0\0\0\x0b{"call": 1}', b"\0\0\0\1\xff"):
        with files_of("db").dial() as sock:
            sock.settimeout(30)
            sock.sendall(garbage)
            assert sock.recv(1) == b""
    assert (await status_of("db")).ready

    os.kill(status.pid, signal.SIGSTOP)
    until(lambda: state(status.pid) == "T")
    monkeypatch.setattr(registry, "ANSWER_TIMEOUT", 0.1)
    assert registry.statuses() == []
    with pytest.raises(TunnelError, match=f"does not answer.*{status.pid}"):
        await close_tunnel("db")


def write_record(name, pid=None):
    with files_of(name).claim() as claim, claim.changing() as record:
        record.pid = pid


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version": "1"}', '{"version": 1, "ports": 3}', "[" * 100_000], ids=len
)
def test_a_damaged_record_is_forgotten_with_a_warning(text, state_folder, caplog):
    write_record("db")
    (state_folder / "db.json").write_text(text)
    assert files_of("db").read(warns=True) == Record()
    assert "cannot be read" in caplog.text


def test_a_record_from_a_later_version_is_left_alone(state_folder):
    write_record("db")
    (state_folder / "db.json").write_text('{"version": 3}')
    with pytest.raises(SettingsError, match="later tunnelkit"):
        write_record("db")
    assert (state_folder / "db.json").read_text() == '{"version": 3}'


def test_state_follows_xdg_and_ignores_strange_files(home, state_folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    write_record("db.eu")
    (state_folder / "db (copy).json").touch()
    assert known_identities() == [Identity("db.eu")]
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "other"))
    assert (known_identities(), files_of("db").path("log")) == ([], str(home / "other/tunnelkit/db.log"))


def test_another_users_state_folder_is_not_trusted(monkeypatch):
    write_record("db")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    for use in (files_of("db").claim, files_of("db").dial):
        with pytest.raises(NoStateFolder, match="another user"):
            use()


def test_the_log_is_bounded_and_can_be_followed_across_a_rotation(state_folder, monkeypatch, caplog):
    write_record("db")
    caplog.set_level(logging.INFO, "tunnelkit")
    monkeypatch.setattr(log_file, "MAX_FILE", 1000)
    log = logging.getLogger("tunnelkit.test")
    with files_of("db").claim() as claim, log_file.to_file(claim):
        log.info("first")
        with Running("logs", "db", "--follow") as following:
            assert following.stdout.readline().endswith(" first\n")
            for batch in range(4):
                for line in range(20):
                    log.info("line %d.%d", batch, line)
                assert [following.stdout.readline().split()[-1] for _ in range(20)] == [
                    f"{batch}.{line}" for line in range(20)
                ]
    assert [path.stat().st_size <= 1000 for path in state_folder.glob("db.log*")] == [True, True]
