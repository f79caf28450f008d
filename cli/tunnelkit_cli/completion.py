"""What the shell offers for Tab. Typer keeps only those that begin with what was typed. Nothing here may raise."""

import contextlib
import os
from collections.abc import Callable
from typing import Annotated

import typer

from tunnelkit.config.document import entry_names
from tunnelkit.errors import TunnelError
from tunnelkit.named import registry
from tunnelkit.named.identity import identify, project_in_force
from tunnelkit.named.state import is_running, known_identities, of_project
from tunnelkit.ssh.ssh_config.aliases import host_aliases

Completer = Callable[..., list[str]]
"""Returns what to offer for one parameter. Typer passes it the context and the incomplete word, if it takes them."""


def names(context: typer.Context, incomplete: str) -> list[str]:
    """Return the tunnels that a name can mean here, each with an `@` if one was typed."""
    file = context.params.get("file")
    found = {*entry_names(file), *(each.name for each in of_project(None))}
    with contextlib.suppress(TunnelError):
        project = project_in_force(file)
        found |= {each.name for each in (of_project(project) if project else known_identities()) if is_running(each)}
    return [("@" if incomplete.startswith("@") else "") + name for name in sorted(found)]


def entries(context: typer.Context) -> list[str]:
    """Return the entries of the file in force."""
    return entry_names(context.params.get("file"))


def gateways(context: typer.Context, incomplete: str) -> list[str]:
    """Return each `@NAME`, and ssh_config's aliases behind whatever user or other gateway was typed."""
    before = incomplete[: max(incomplete.rfind("@"), incomplete.rfind(",")) + 1]
    aliases = [] if before == "@" else host_aliases(context.params.get("ssh_config"))
    return [*names(context, "@"), *(before + alias for alias in aliases)]


def rest_of_gateway(context: typer.Context, incomplete: str) -> list[str]:
    """Complete a target. Bash splits `me@bast` in two, and the second half then looks like the first target."""
    return [f"@{alias}" for alias in host_aliases(context.params.get("ssh_config"))] if incomplete[:1] == "@" else []


def forwards(context: typer.Context) -> list[str]:
    """Return the forwards of the running tunnel that the command has named."""
    with contextlib.suppress(TunnelError):
        identity = identify(context.params.get("name") or "", context.params.get("file"))
        return [each.name for each in registry.status(identity).forwards]
    return []


def stand_in(completer: Completer | None) -> Callable[..., None]:
    """Return a command that is never run, and has only a first argument, which `completer` completes."""

    def command(first: Annotated[str, typer.Argument(autocompletion=completer)]) -> None:
        pass

    return command


def _is_for_bash() -> bool:
    """Return whether bash has started this process to complete a word."""
    return os.environ.get("_TUNNELKIT_COMPLETE") == "complete_bash"


def typed_words() -> list[str]:
    """Return the words after `tunnelkit` on the line that bash, zsh or fish wants completed, or else an empty list.

    The last word is the incomplete one, and may be empty. A line with quotes or backslashes also gives an empty list,
    because only Typer knows how it will split those.
    """
    if _is_for_bash():
        line = os.environ.get("COMP_WORDS", "")
        words = [*line.split(), ""][: int(os.environ.get("COMP_CWORD", 0)) + 1]
    elif os.environ.get("_TUNNELKIT_COMPLETE") in ("complete_zsh", "complete_fish"):
        line = os.environ.get("_TYPER_COMPLETE_ARGS", "")
        words = [*line.split(), ""] if line.endswith(" ") else line.split()
    else:
        return []
    return [] if set(line) & set("'\"\\") else words[1:]


def mend_bash_words() -> None:
    """Join each `@` to the word after it, in the words that bash has put in the environment to be completed.

    Bash makes `@prod` two words, although it replaces the whole of it with what it is offered.
    """
    if _is_for_bash():
        typed = os.environ.get("COMP_WORDS", "")
        words = (typed.split("\n") if "\n" in typed else typed.split())[: int(os.environ.get("COMP_CWORD", 0)) + 1]
        joined = "\n".join(words).replace("@\n", "@")
        os.environ["COMP_CWORD"] = str(int(os.environ.get("COMP_CWORD", 0)) - "\n".join(words).count("@\n"))
        os.environ["COMP_WORDS"] = joined
