"""`ls`, `status` and Tab load little, and say what they would say with everything loaded."""

import os
import re
import signal
import subprocess
import time

import pytest
import typer

from tests.lab.command import COMMAND, tab_variables, tunnelkit
from tests.lab.processes import state
from tests.lab.waiting import until
from tunnelkit.named import registry
from tunnelkit_cli import completion
from tunnelkit_cli.help import Command
from tunnelkit_cli.main import build
from tunnelkit_cli.parsing import TakesText

HEAVY = {"pydantic", "pydantic_settings", "asyncssh", "asyncio", "anyio", "uvloop", "rich", "httpx2"}
HEAVY |= {"tunnelkit.ssh.ssh_config.resolver"}


@pytest.fixture
def project(write_file, home):
    write_file(db={"targets": ["db:5432"]}, web={})
    (home / ".ssh").mkdir(exist_ok=True)
    (home / ".ssh/config").write_text("Host bastion\n")


def test_ls_status_and_tab_load_nothing_heavy(project, cli):
    assert cli("up", "db", "-d").returncode == 0
    lines = ["ls", "ls --all --json", "status", "status db", "status db --json -f tunnelkit.toml"]
    cases = [(line.split(), {}, "db") for line in lines]
    tabs = {"": "status", "status ": "db", "status --json ": "web", "run @": "@db", "open ": "bastion"}
    cases += [([], tab_variables(typed), offer) for typed, offer in tabs.items()]
    cases += [([], tab_variables("open b", shell), "bastion") for shell in ("zsh", "fish")]
    cases += [([], tab_variables("", shell), "List running tunnels") for shell in ("zsh", "fish")]
    for arguments, variables, expected in cases:
        done = tunnelkit(*arguments, env=variables | {"PYTHONPROFILEIMPORTTIME": "1"})
        loaded = set(re.findall(r"^import time:.*\| +(\S+)$", done.stderr, re.MULTILINE))
        assert "typer" in loaded and not loaded & HEAVY, (arguments, variables)
        assert done.returncode == 0 and expected in done.stdout, (arguments, variables)


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab_offers_what_it_would_with_every_command_loaded(project, cli, monkeypatch, shell):
    lines = [f"{name} " for name in typer.main.get_command(build()).commands]
    lines += ["", "re", "--", "-v ", "-v open ", "nothing ", "run @", "open me@b", "open --con", "open --name=d"]
    lines += ["open -i ", "open bastion ", "status --json -", "status -f /dev/null ", "status db ", "open 'b"]
    for typed in lines:
        with monkeypatch.context() as patch:
            for name, value in tab_variables(typed, shell).items():
                patch.setenv(name, value)
            quick = cli()
            patch.setattr(completion, "typed_words", list)
            patch.setattr(TakesText, "parse_args", Command.parse_args)
            whole = cli()
        assert (quick.returncode, quick.stdout, quick.stderr) == (0, whole.stdout, ""), typed


def test_a_command_that_takes_only_text_gets_the_values_that_typer_would_give():
    commands = [each for each in typer.main.get_command(build()).commands.values() if isinstance(each, TakesText)]
    assert commands
    for command in commands:
        words = []
        for parameter in command.params:
            assert parameter.callback is None
            is_option = parameter.opts[0].startswith("-")
            words += parameter.opts[:1] * is_option + ["7"] * (not getattr(parameter, "is_flag", False))
        quick, usual = typer.Context(command), typer.Context(command)
        command.parse_args(quick, [*words])
        Command.parse_args(command, usual, [*words])
        as_lists = {name: list(value) if isinstance(value, tuple) else value for name, value in quick.params.items()}
        assert as_lists == usual.params


async def test_tunnels_that_do_not_answer_are_waited_for_together(background, monkeypatch, caplog):
    *stuck, _ = [await background(name) for name in ("a", "b", "c")]
    for each in stuck:
        os.kill(each.pid, signal.SIGSTOP)
    until(lambda: all(state(each.pid) == "T" for each in stuck))
    monkeypatch.setattr(registry, "ANSWER_TIMEOUT", 2)
    started = time.monotonic()
    assert [each.name for each in registry.statuses()] == ["c"]
    assert time.monotonic() - started < 2 * registry.ANSWER_TIMEOUT
    assert caplog.text.count("does not answer") == 2


async def test_status_ends_quietly_if_its_reader_has_gone(background):
    await background()
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as stdout:
        done = subprocess.run([*COMMAND, "status", "db", "--json"], stdout=stdout, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
