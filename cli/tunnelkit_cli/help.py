"""How help is laid out: commands first and whole, options in groups, and arguments as a manual writes them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

Function = TypeVar("Function", bound=Callable[..., Any])

OWN_OPTIONS = "Options"
FILE_AND_LOG = "File and log"
GROUPS = (OWN_OPTIONS, "Gateway", "Login", "Host keys", "Listeners", "The link", FILE_AND_LOG)
"""The headings of the options, in the order that they are shown."""

_NAME_COLUMN = 26


class Command(TyperCommand):
    """A command whose help has this layout. A module may define a subclass `Parser` to read its words another way."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [_in_usage(each) for each in self.params if isinstance(each, TyperArgument)]
        return [self.options_metavar or "[OPTIONS]", *arguments]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_parameters(self, ctx, formatter)


class TakesCommand(Command):
    """A command whose own arguments are followed by a command line."""

    allow_extra_args = True  # The command can then say that its `--` is missing.

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


class Group(TyperGroup):
    """A group of commands with this layout."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = [(name, _summary(command.help)) for name, command in self.commands.items() if not command.hidden]
        with formatter.section("Commands"):
            formatter.write_dl(rows)
        _write_parameters(self, ctx, formatter)


class App(typer.Typer):
    """A Typer whose commands have this layout."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"cls": Group, **options})

    def command(self, name: str | None = None, **options: Any) -> Callable[[Function], Function]:
        return super().command(name, **{"cls": Command, **options})


def _write_parameters(command: TyperCommand | TyperGroup, ctx: Any, formatter: Any) -> None:
    sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", *GROUPS)}
    for parameter in command.get_params(ctx):
        if isinstance(parameter, TyperArgument):
            if parameter.help:
                sections["Arguments"].append((_name(parameter), parameter.help))
        elif record := parameter.get_help_record(ctx):
            sections[getattr(parameter, "rich_help_panel", None) or OWN_OPTIONS].append(record)
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=_NAME_COLUMN)


def _name(argument: TyperArgument) -> str:
    return argument.metavar or str(argument.name).upper()


def _in_usage(argument: TyperArgument) -> str:
    text = _name(argument) + ("..." if argument.nargs == -1 else "")
    return text if argument.required else f"[{text}]"


def _summary(text: str | None) -> str:
    return " ".join(inspect.cleandoc(text or "").partition("\n\n")[0].split())
