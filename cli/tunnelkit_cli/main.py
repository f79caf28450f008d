"""The entry point: finds the command, and turns errors into a message and an exit code."""

import gc
import importlib
import io
import itertools
import sys
from collections.abc import Coroutine
from typing import Annotated, NoReturn, cast

import typer

import tunnelkit
from tunnelkit.config.document import entry_names
from tunnelkit.model.secrets import is_key_text
from tunnelkit_cli import completion, output
from tunnelkit_cli.catalogue import COMMANDS
from tunnelkit_cli.help import App, Command
from tunnelkit_cli.parsing import Root, TakesText

OWN_FAILURE = 125
"""The exit code for every failure of `run` and `remote` themselves. Their other codes are their command's."""

_GROUPS = ("consul", "fleet")
"""The commands that have subcommands, and so a folder with a module `group`."""

_DIALLING = ("open", "ssh", "up", "remote", "trust", "doctor", "consul", "fleet")
"""The commands that always load asyncssh, unless they detach."""

_NAMED = ("down", "restart", "add", "remove", "reload", "env", "ls", "status", "logs", "close", "terraform")
"""The commands that are only about named tunnels."""

_HELP = """SSH tunnels that keep their port through any outage.

\b
Examples:
  tunnelkit demo
  tunnelkit open jumpbox:22 consul:8500
  tunnelkit ssh -fNL 5432:localhost:5432 jumpbox
  tunnelkit run jumpbox db:5432 -- psql -h {db.host} -p {db.port}
  tunnelkit doctor jumpbox consul:8500
"""


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=output.print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
    verbose: output.Verbose = 0,
) -> None:
    output.configure(verbose=verbose)


def _empty_app() -> App:
    return App(
        help=_HELP,
        cls=Root,
        callback=_root,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def build(command: str | None = None) -> typer.Typer:
    """Return the application with only this command, or with all of them if it is none of ours.

    Building the options of every command would slow every start.
    """
    app = _empty_app()
    for name in [command] if command in COMMANDS else COMMANDS:
        label = COMMANDS[name].label
        if name in _GROUPS:
            app.add_typer(importlib.import_module(f"tunnelkit_cli.{name}.group").group, name=name, short_help=label)
        else:
            module = importlib.import_module(f"tunnelkit_cli.{name}")
            app.command(name, cls=getattr(module, "Parser", Command), short_help=label)(getattr(module, name))
    return app


def _load_for_tab(words: list[str]) -> typer.Typer:
    """Return as little of the application as can complete the last of these words.

    Most commands' modules load pydantic and asyncio, which would make a Tab slow. None of them is needed to complete
    a command's name or its first argument.
    """
    cast(dict[str, object], sys.modules).setdefault("rich", None)  # Typer would load it to strip markup from labels.
    *before, incomplete = words
    command = before[0] if before else ""
    is_first_argument = len(before) == 1 and command in COMMANDS and COMMANDS[command].first_argument is not None
    if incomplete.startswith("-") or (before and not is_first_argument):
        return build(command)
    app = _empty_app()
    for name in before or COMMANDS:
        label, first_argument = COMMANDS[name]
        app.command(name, cls=TakesText, short_help=label)(completion.stand_in(first_argument))
    return app


def _load(command: str | None, arguments: list[str]) -> typer.Typer:
    if words := completion.typed_words():
        return _load_for_tab(words)
    if sys.platform == "win32" and command in _NAMED and not {"-h", "--help"}.intersection(arguments):
        raise tunnelkit.SettingsError("Named tunnels need a Unix system.")
    if command not in _DIALLING or {"-d", "--detach"}.intersection(arguments):
        return build(command)
    from tunnelkit.runtime.threads import loading_meanwhile

    gc.disable()
    with loading_meanwhile("asyncssh"):
        app = build(command)
    gc.enable()
    return app


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its code."""
    completion.mend_bash_words()
    arguments = sys.argv[1:] or ["--help"]
    words = None
    command = next((argument for argument in arguments if not argument.startswith("-")), None)
    passes_status = command in ("run", "remote")
    if passes_status and "--" in arguments:  # What follows is the user's command, and is not parsed.
        split = arguments.index("--")
        words = arguments[split + 1 :]
        arguments = arguments[:split]
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character of a name or a diff.
    output.configure()
    try:
        app = _load(command, arguments)
        gc.freeze()  # What is loaded lives on, so the collector need not go over it, above all as Python exits.
        code = app(arguments, prog_name="tunnelkit", standalone_mode=False, obj=words)
        if isinstance(code, Coroutine):
            from tunnelkit.runtime import loops  # It loads anyio, which `--help` and a health check do without.

            code = loops.run(code)
        if code == tunnelkit.GatewayError.exit_code and not passes_status:
            _hint_at_entry(arguments)
        if sys.stdout is not None:  # It is None if the process started with it closed.
            sys.stdout.flush()
    except typer.TyperException as error:
        message = error.format_message()
        if any(is_key_text(argument) for argument in arguments):  # The message may quote that argument.
            message = "Bad usage. Key text does not belong among the arguments: put it in TUNNELKIT_KEY."
        if passes_status and words is None:
            message += "\nWrite the command after --, so that its options are not taken for ours."
        place = getattr(getattr(error, "ctx", None), "command_path", None)
        place = place or (f"tunnelkit {command}" if command in COMMANDS else "tunnelkit")
        output.log.error("%s\nSee `%s --help`.", message, place)
        code = OWN_FAILURE if passes_status else 2
    except tunnelkit.TunnelError as error:
        output.report(error)
        if isinstance(error, tunnelkit.GatewayError):
            _hint_at_entry(arguments)
        code = OWN_FAILURE if passes_status else error.exit_code
    except (KeyboardInterrupt, typer.Abort):
        code = 130
    except BrokenPipeError:
        code = output.give_up_stdout()
    except Exception as error:
        output.report(error, f"Unexpected {type(error).__name__}. This is a bug: run again with -vv, and report it.")
        code = OWN_FAILURE if passes_status else 1
    sys.exit(code if isinstance(code, int) else 0)


def _hint_at_entry(arguments: list[str]) -> None:
    """Say so if the gateway that could not be reached was the name of an entry, typed without its @."""
    if {"up", "reload", "restart", "add", "wait"}.intersection(arguments):  # These take names, and no gateway.
        return
    words = [word.rpartition("=")[2] for before, word in itertools.pairwise(arguments) if before != "--name"]
    for name in set(entry_names()).intersection(words):
        output.log.error("%s was taken for a host. For the tunnel in tunnelkit.toml, write @%s.", name, name)
