"""The kind of command group that `tunnelkit consul` and `tunnelkit fleet` are."""

import functools
import importlib
from typing import Any

import typer.main

from tunnelkit_cli.adapters import OptionsAnywhere


class AdapterGroup(OptionsAnywhere):
    """A group NAME whose subcommands are those of `tunnelkit_cli.NAME.commands`, which is imported on first use.

    The adapters load httpx2, which would add a quarter to the time of `tunnelkit --help`. Hence this lazy import.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.commands  # The base class has set an attribute that would hide the property.

    @functools.cached_property
    def commands(self) -> Any:  # type: ignore[override]
        return typer.main.get_group(importlib.import_module(f"tunnelkit_cli.{self.name}.commands").app).commands
