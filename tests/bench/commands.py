"""How long the commands that only look take, beside a Python that does nothing but import typer."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

from tests.lab import command

BASELINE = '`python -c "import typer"`'
TURNS = 7
"""How often each line is timed in a round. A start is so short that a single one is mostly noise."""


def lines():
    """Return the arguments and the variables of each line that is timed, by its title."""
    found = {BASELINE: ([sys.executable, "-c", "import typer"], {})}
    for typed in ("ls", "ls --json", "status bench", "status bench --json"):
        found[f"`{typed}`"] = ([*command.COMMAND, *typed.split()], {})
    for typed in ("", "status ", "run @", "open "):
        found[f"`tunnelkit {typed}`, Tab in bash"] = (command.COMMAND, command.tab_variables(typed))
    for typed in ("", "open --"):
        found[f"`tunnelkit {typed}`, Tab in zsh"] = (command.COMMAND, command.tab_variables(typed, "zsh"))
    return found


def milliseconds(arguments, variables):
    started = time.perf_counter()
    subprocess.run(arguments, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return (time.perf_counter() - started) * 1000


def markdown(lab, rounds):
    """Return the table of medians, in a project whose tunnel is running. The lines take turns within a round."""
    sshd, figures = lab.sshd, defaultdict(list)
    entry = f'[tunnels.bench]\ngateway = "{sshd.address}"\ntargets = ["127.0.0.1:{lab.target}"]\n'
    project = Path(lab.folder, "project")
    project.mkdir()
    (project / "tunnelkit.toml").write_text(entry)
    with (
        mock.patch.dict(os.environ, HOME=lab.folder, XDG_STATE_HOME=lab.folder),
        contextlib.chdir(project),
        command.Running("open", "@bench", *sshd.flags, "--json") as running,
    ):
        running.ready()
        for _ in range(rounds * TURNS):
            for title, line in lines().items():
                figures[title].append(milliseconds(*line))
    medians = {title: statistics.median(times) for title, times in figures.items()}
    rows = [f"| {title} | {median:,.0f} | {median / medians[BASELINE]:.2f}× |" for title, median in medians.items()]
    return "\n".join(["| From start to exit | ms | ratio |", "|---|--:|--:|", *rows])
