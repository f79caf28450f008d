"""What a person sees at the terminal when something is not as they thought."""

import json
import os
import re
import signal

import pytest
import typer

import tunnelkit
from tests.lab.command import TUNNELKIT, Running
from tests.lab.keyboard import Keyboard
from tests.lab.named import cli, own_folder, write_file  # noqa: F401
from tests.lab.processes import state
from tests.lab.waiting import free_port, until
from tunnelkit.consul import Consul
from tunnelkit_cli.main import build

# ruff: noqa: F811

RED, YELLOW = "\x1b[31m", "\x1b[33m"


def steps(done):
    return [(step["step"], step["ok"]) for step in json.loads(done.stdout)["steps"]]


def test_a_port_that_a_tunnel_of_ours_holds_is_said_to_be_ours(sshd, echo, write_file, cli, home):
    port, closed = free_port(), f"127.0.0.1:{free_port()}"
    write_file(staging={"targets": [f"db={port}:{echo.address}", closed]}, other={"targets": [f"{port}:a:1"]})
    cli("up", "staging", "--detach")
    done = cli("doctor", "@staging", "--json")
    checked = [("listen", True), ("forwarding", True), ("target", True), ("listen", True), ("target", False)]
    assert (done.returncode, steps(done)) == (14, [("login", True), *checked])
    own = cli("doctor", sshd.address, f"{port}:{echo.address}", *sshd.flags)
    assert (own.returncode, "the running tunnel staging has" in own.stdout, "takes connections" in own.stdout) == (
        0,
        True,
        True,
    )
    for arguments in (
        ["open", "@other"],
        ["up", "other", "--detach"],
        ["run", "@other", "--", "true"],
        ["add", "staging", f"{port}:a:1"],
    ):
        assert f"in use by your tunnel staging of {home}/tunnelkit.toml, for db" in cli(*arguments).stderr


def test_doctor_goes_on_after_a_bad_target_and_reads_the_sidecars_environment(sshd, echo, cli, monkeypatch):
    assert "Which gateway?" in cli("doctor").stderr
    monkeypatch.setenv("TUNNELKIT_GATEWAY", sshd.address)
    monkeypatch.setenv("TUNNELKIT_TARGETS", f"0:127.0.0.1:{free_port()},0:{echo.address}")
    done = cli("doctor", *sshd.flags, "--json")
    assert (done.returncode, steps(done)[-3:]) == (14, [("target", False), ("listen", True), ("target", True)])


def test_the_tunnel_of_the_environment_is_waited_for_and_listed(sshd, echo, cli):
    environment = {"TUNNELKIT_GATEWAY": sshd.address, "TUNNELKIT_TARGETS": f"0:{echo.address}"}
    with Running("up", *sshd.flags, "--json", env=environment) as process:
        assert cli("wait", "--timeout", 30).returncode == 0
        (listed,) = json.loads(cli("ls", "--json").stdout)
        assert (listed["pid"], process.ready()["name"]) == (process.pid, None)
        assert (cli("close", listed["name"]).returncode, process.wait()) == (0, 0)


def test_a_sidecar_with_no_home_makes_none(sshd, echo, home):
    environment = {"TUNNELKIT_GATEWAY": sshd.address, "TUNNELKIT_TARGETS": f"0:{echo.address}"}
    with Running("up", *sshd.flags, "--json", env=environment | {"HOME": f"{home}/none"}) as process:
        assert process.ready()["ready"] and not (home / "none").exists()


@pytest.mark.parametrize("how", [["open"], ["open", "--name", "a"], ["run"]])
def test_a_failure_at_the_start_is_said_once_and_last(sshd, echo, cli, how):
    closed = f"127.0.0.1:{free_port()}"
    for cause, arguments in {
        "refused": [closed],
        "rejected": [sshd.address, "-l", "nobody-at-all"],
        "in use": [sshd.address, f"{echo.port}:a:1"],
        "is running, on that port": [sshd.address, closed, "--check"],
    }.items():
        log = cli(*how, *arguments, *sshd.flags, *(["--", "true"] if how == ["run"] else [])).stderr
        assert (log.count("error:"), log.count(cause), "closed" in log) == (1, 1, False), log


def test_a_slip_of_the_hand_is_named(echo, write_file, cli):
    write_file(staging={"targets": [f"db={echo.address}"]})
    nowhere = ["-F", "none", "-o", "HostName=127.0.0.1", "-p", free_port()]
    for arguments in (["open", "staging"], ["doctor", "staging"], ["remote", "staging"]):
        assert "write @staging" in cli(*arguments, *nowhere, *(["--", "true"] if "remote" in arguments else [])).stderr
    for command in ("status", "logs", "env", "reload"):
        assert "has not been started yet. Run `tunnelkit up staging --detach`" in cli(command, "staging").stderr
    assert "Did you mean staging?" in cli("status", "stagign").stderr
    for command in ("run", "remote"):
        done = cli(command, "@staging", "curl", "-s", "x")
        assert (done.returncode, "Write the command after --" in done.stderr) == (125, True)
    done = cli("run", "@staging", "--", "echo", "{db.hots}", "{print.x}")
    assert (done.stdout, done.stderr.count("warning"), "Did you mean host?" in done.stderr) == (
        "{db.hots} {print.x}\n",
        1,
        True,
    )


def every_command(command, words=()):
    yield words
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from every_command(subcommand, (*words, name))


def test_help_fits_80_columns(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    pages = {words: cli(*words, "--help").stdout for words in every_command(typer.main.get_command(build()))}
    for page in pages.values():
        assert [line for line in page.splitlines() if len(line) > 80] == []
        assert not re.search(r"\{[A-Z]+\}|<(str|list|int)", page)
        assert "..." not in page.partition("Commands:")[2].partition("\n\n")[0]
    assert pages["open",].startswith("Usage: tunnelkit open [OPTIONS] GATEWAY [TARGET...]\n")
    assert all(f"\n{title}:\n" in pages["open",] for title in ("Gateway", "Login", "Host keys", "Listeners"))
    assert pages["consul",].index("Commands:") < pages["consul",].index("Options:")


def test_trouble_is_coloured_and_explained(link, echo, write_file, cli):
    write_file(db={"gateway": link.address, "targets": ["db=a-rather-long-name.eu-west-1.rds.example.invalid:5432"]})
    cli("up", "--detach")
    link.take_down()
    with Keyboard(TUNNELKIT, "ls", "--watch", env={"COLUMNS": "80"}) as terminal:
        terminal.expect(f"{YELLOW}reconnecting for ")
        assert "gateway 127.0.0.1" in terminal.expect("example.invalid:5432")
        terminal.type("q")
        assert (terminal.wait(), terminal.echoes) == (0, True)
    with Keyboard(TUNNELKIT, "doctor", "@db") as terminal:  # With no link to borrow, it dials to find the step.
        assert terminal.wait() == 10 and f"{RED}FAIL" in terminal.screen


def test_ls_all_says_why_each_tunnel_ended(echo, write_file, cli):
    entry = {"targets": [echo.address]}
    write_file(closed=entry, failed={"user": "nobody-at-all"}, idle=entry | {"idle_timeout": 0.05}, killed=entry)
    started = {
        each["name"]: each["pid"] for each in map(json.loads, cli("up", "--detach", "--json").stdout.splitlines())
    }
    cli("close", "closed")
    os.kill(started["killed"], signal.SIGKILL)
    until(lambda: not any(map(state, started.values())))
    reasons = {each["name"]: each["reason"] for each in json.loads(cli("ls", "--all", "--json").stdout)}
    expected = {"closed": "tunnelkit close", "failed": "rejected the login", "idle": "idle_timeout", "killed": "killed"}
    assert {name: expected[name] in reason for name, reason in reasons.items()} == dict.fromkeys(expected, True)
    assert ("rejected the login" in cli("ls", "--all").stdout, cli("ls", "--json").stdout) == (True, "[]\n")


async def test_a_notebook_is_not_told_to_call_asyncio_run(sshd):
    with tunnelkit.open(sshd.address, **sshd.settings) as tunnel, pytest.raises(tunnelkit.SettingsError) as caught:
        Consul(tunnel)
    assert "asyncio.run" not in str(caught.value) and "`async with` in place of `with`" in str(caught.value)
