"""How one field of TunnelSettings is read and shown."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import GetCoreSchemaHandler, SecretBytes, SecretStr, ValidationInfo
from pydantic_core import CoreSchema, core_schema

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import local_path
from tunnelkit.model.secrets import shown


@dataclass(frozen=True)
class Place:
    """Where some values were written. It is the context of their validation."""

    describe: Callable[[str], str] = "the setting {}".format
    """Names one setting there, for a message."""
    folder: str = ""
    """What their paths are relative to, if not the current folder."""


@dataclass(frozen=True)
class Setting:
    """The annotation that gives a field its parser and its flag."""

    parse: Callable[[object], object]
    help: str
    metavar: str = ""
    """What the flag's value is called. With none, the flag is a switch."""
    short: str = ""
    many: bool = False
    secret: bool = False
    is_path: Callable[[str], bool] | None = None
    """Tells which of its values are paths."""

    def __get_pydantic_core_schema__(self, source: object, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_before_validator_function(self._validate, handler(source))

    def _validate(self, given: object, info: ValidationInfo) -> object:
        """Raises SettingsError, which pydantic lets through. Its own error would hold the input, secrets and all."""
        place = info.context if isinstance(info.context, Place) else Place()
        where = place.describe(info.field_name or "")
        try:
            return self._anchored(self.parse(revealed(given)), place.folder)
        except ValueError as problem:
            value = "" if self.secret else f" {shown(given)}"
            message = f"Bad value{value} for {where}: {problem}."
        except SettingsError as problem:  # There is a bad address within the value.
            message = f"In {where}: {problem}"
        # It is raised out here, so that no exception that holds the value is chained to it.
        raise SettingsError(message)

    def _anchored(self, value: object, folder: str) -> object:
        if isinstance(value, tuple):
            return tuple(self._anchored(item, folder) for item in value)
        if isinstance(value, str) and self.is_path and self.is_path(value):
            return local_path(value, folder)
        return value


def revealed(value: object) -> object:
    """A value, or a list of them, with each secret as plain text."""
    if isinstance(value, list | tuple):
        return tuple(map(_revealed_item, value))
    return _revealed_item(value)


def _revealed_item(value: object) -> object:
    return value.get_secret_value() if isinstance(value, SecretStr | SecretBytes) else value
