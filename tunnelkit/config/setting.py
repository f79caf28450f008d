"""What one field of TunnelSettings declares: how it is read and shown, what it decides, and whether it can change."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum, StrEnum, auto

from pydantic import GetCoreSchemaHandler, SecretBytes, SecretStr, ValidationInfo
from pydantic_core import CoreSchema, core_schema

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import local_path
from tunnelkit.model.secrets import shown


class Decides(Enum):
    """What a setting decides. That says what happens if a command asks for another value than a running tunnel has."""

    DESTINATION = auto()
    """Where bytes go. The tunnel is not used."""
    ACCESS = auto()
    """Who can use the tunnel's ports. Those ports are not used."""
    LOGIN = auto()
    """How the link is made and trusted. The command logs in by itself."""
    TUNING = auto()
    """Nothing that is worth a login. The running tunnel's value applies."""


class Reload(Enum):
    """Whether `reload` can give a running tunnel a new value of a setting."""

    AT_ONCE = auto()
    WITH_NEW_LINK = auto()
    NEVER = auto()
    """The value is built into the engine as it starts, so a new one takes a restart."""


class Topic(StrEnum):
    """The heading under which `--help` lists a setting."""

    GATEWAY = "Gateway"
    LOGIN = "Login"
    HOST_KEYS = "Host keys"
    LISTENERS = "Listeners"
    """These mean nothing to a command that opens no port."""
    LINK = "The link"


@dataclass(frozen=True)
class Place:
    """Where some values were written. It is the context in which pydantic validates them."""

    describe: Callable[[str], str] = "the setting {}".format
    """Names one setting of that place, for a message."""
    folder: str = ""
    """The folder that their paths are relative to, if not the current one."""


@dataclass(frozen=True)
class Setting:
    """The annotation that defines a setting. Its keyword, flag, variable and file key all follow from this."""

    parse: Callable[[object], object]
    help: str
    metavar: str = ""
    """What `--help` calls the flag's value. With none, the flag is a switch."""
    short: str = ""
    _: KW_ONLY
    decides: Decides
    reload: Reload
    topic: Topic
    many: bool = False
    secret: bool = False
    is_path: Callable[[str], bool] | None = None
    """Tells which of the setting's values are paths, and so are made absolute."""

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
        # The error is raised out here, so that no exception that holds the value is chained to it.
        raise SettingsError(message)

    def _anchored(self, value: object, folder: str) -> object:
        if isinstance(value, tuple):
            return tuple(self._anchored(item, folder) for item in value)
        if isinstance(value, str) and self.is_path and self.is_path(value):
            return local_path(value, folder)
        return value


def revealed(value: object) -> object:
    """Return a value, or a list of them, with each secret as plain text."""
    if isinstance(value, list | tuple):
        return tuple(map(_revealed_item, value))
    return _revealed_item(value)


def _revealed_item(value: object) -> object:
    return value.get_secret_value() if isinstance(value, SecretStr | SecretBytes) else value
