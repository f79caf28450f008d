"""Running the examples of docs/, and the command without the cost of a process."""

import contextlib
import io
import logging
import re
import shlex
import subprocess
import sys
from unittest import mock

from tests.lab.programs import ROOT
from tunnelkit_cli.main import main


def blocks(page, language, substitutes=None, heading=None):
    """The fenced blocks in one language, of a page or of one section, with the lab's addresses put in."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = text.split(f"# {heading}\n")[1].split("\n## ")[0]
    if substitutes:  # All at once, as a random port that was put in may look like the next thing to replace.
        text = re.sub("|".join(map(re.escape, substitutes)), lambda shown: substitutes[shown[0]], text)
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return found


def name_jumpbox(sshd, home, monkeypatch):
    """Make `jumpbox` an alias of the lab's server, and HOME the current folder."""
    lines = ["Host jumpbox", "HostName 127.0.0.1", f"Port {sshd.port}", f"User {sshd.user}"]
    lines += [f"IdentityFile {sshd.key}", f"UserKnownHostsFile {sshd.known_hosts}"]
    (home / "ssh_config").write_text("\n".join(lines))
    monkeypatch.setenv("TUNNELKIT_SSH_CONFIG", str(home / "ssh_config"))
    monkeypatch.chdir(home)


def run_python(block):
    """Returns the printed lines, having checked them against any comments after a `print`."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(block, {})
    lines = printed.getvalue().splitlines()
    assert lines == (re.findall(r"^print\(.*  # (.*)", block, re.MULTILINE) or lines)
    return lines


def run_commands(block, monkeypatch):
    """Run a block of `export` and `tunnelkit` lines, and return each command's output."""
    outputs = []
    for first, *words in filter(None, (shlex.split(line, comments=True) for line in block.splitlines())):
        if first == "export":
            for word in words:
                monkeypatch.setenv(*word.split("=", 1))
        else:
            done = in_process(*words)
            assert (first, done.returncode) == ("tunnelkit", 0), done
            outputs.append(done.stdout)
    return outputs


def in_process(*arguments, input=b""):
    """For commands that set no signal handler, from a test with no event loop."""
    logger = logging.getLogger("tunnelkit")
    level, handlers = logger.level, list(logger.handlers)
    stdin, stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogateescape") for data in (input, b"", b"")
    )
    try:
        with mock.patch.multiple(
            sys, argv=["tunnelkit", *map(str, arguments)], stdin=stdin, stdout=stdout, stderr=stderr
        ):
            main()
    except SystemExit as exit:
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(arguments, exit.code, stdout.read(), stderr.read())
    finally:
        logger.setLevel(level)
        logger.handlers[:] = handlers
