"""The arguments by which commands name a tunnel. They are apart from options.py, which loads pydantic."""

from typing import Annotated

import typer

from tunnelkit_cli import completion
from tunnelkit_cli.help import FILE_AND_LOG

_NAME_HELP = "A tunnel of this project, or one of your own."

Name = Annotated[str, typer.Argument(metavar="NAME", autocompletion=completion.names, help=_NAME_HELP)]
Names = Annotated[list[str] | None, typer.Argument(metavar="NAME", autocompletion=completion.names, help=_NAME_HELP)]
File = Annotated[
    str | None, typer.Option("-f", "--file", metavar="FILE", help="The tunnelkit.toml.", rich_help_panel=FILE_AND_LOG)
]
