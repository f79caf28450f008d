"""The settings from one source, checked, each with a note of where it was written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tunnelkit.config.setting import Place
from tunnelkit.config.settings import TunnelSettings


class Source(StrEnum):
    """Where a setting can be written, from the source that wins to the one that loses."""

    ARGUMENT = "argument"
    MODEL = "model"
    ENTRY = "entry"
    ENVIRONMENT = "environment"
    DEFAULTS = "defaults"

    def beats(self, other: "Source") -> bool:
        """Return whether a value from this source wins over one from the `other`."""
        return list(Source).index(self) < list(Source).index(other)


class Origin(NamedTuple):
    """Where one setting was written: its source for code, and `text` for a person."""

    source: Source
    text: str


@dataclass(frozen=True)
class Choice:
    """One setting's value in one source. `folder` is what the sockets of its forwards are relative to."""

    value: object = field(repr=False)
    origin: Origin
    folder: str


Layer = dict[str, Choice]


def parse_layer(given: Mapping[str, object], source: Source, describe: Callable[[str], str], folder: str = "") -> Layer:
    """Check one source's values, and return those that are set. Raises SettingsError.

    `describe` says where the setting of a name was written, and `folder` is what paths are relative to.
    """
    checked = TunnelSettings.model_validate(given, context=Place(describe, folder))
    return {
        name: Choice(value, Origin(source, describe(name)), folder)
        for name, value in checked
        if name in checked.model_fields_set
    }
