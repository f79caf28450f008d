"""The options that commands share, declared once. Their flags are derived from the fields of TunnelSettings."""

import functools
import inspect
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from tunnelkit.config import values
from tunnelkit.config.document import entry_names
from tunnelkit.config.environment import misspelt_variables, variable
from tunnelkit.config.setting import Topic
from tunnelkit.config.settings import SETTINGS
from tunnelkit.errors import SettingsError
from tunnelkit.named.request import Request
from tunnelkit_cli import completion, output
from tunnelkit_cli.arguments import File
from tunnelkit_cli.help import FILE_AND_LOG

Gateway = Annotated[
    str,
    typer.Argument(
        metavar="GATEWAY",
        autocompletion=completion.gateways,
        help="[user@]host[:port], an ssh_config alias, several with commas, or @NAME from the file.",
    ),
]
Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="TARGET",
        autocompletion=completion.rest_of_gateway,
        help="[NAME=][[ADDR:]PORT:]HOST:PORT; a socket's path on either side; consul://SERVICE.",
    ),
]
Local = Annotated[list[str] | None, typer.Option("-L", metavar="[ADDR:]PORT:HOST:PORT", help="A target, as in ssh.")]
NewName = Annotated[
    str | None,
    typer.Option(
        "--name", metavar="NAME", autocompletion=completion.names, help="Name the tunnel; it remembers its ports."
    ),
]
Detach = Annotated[
    bool, typer.Option("-d", "--detach", help="Return once ready, and leave it running in the background.")
]
Health = Annotated[
    str | None, typer.Option("--health", metavar="[ADDR:]PORT", help="Serve /healthz, /readyz, /status and /metrics.")
]
_Quiet = Annotated[bool, typer.Option("-q", "--quiet", help="Log only errors.", rich_help_panel=FILE_AND_LOG)]
_LogFormat = Annotated[str | None, typer.Option(metavar="FORMAT", help="text or json.", rich_help_panel=FILE_AND_LOG)]

LISTENER_SETTINGS = [name for name, setting in SETTINGS.items() if setting.topic is Topic.LISTENERS]
"""The settings that mean nothing to a command that opens no port."""


@dataclass(frozen=True, repr=False)
class Flags:
    """The shared options as they were given."""

    settings: dict[str, object]
    file: str | None

    def request(self, gateway: str | None, targets: Sequence[str] = (), name: str | None = None) -> Request:
        """Return the request for a gateway or `@NAME` with these options."""
        return Request(gateway, targets, self.settings, self.file, name, flag_of)


def flag_of(name: str) -> str:
    """Return the long flag of a setting."""
    return "--" + name.replace("_", "-")


def with_flags(
    without: Collection[str] = (), level: int = logging.WARNING, short: bool = True
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace a command's `flags: Flags` parameter by the shared options.

    `level` is how much it logs by default. Without `short`, settings have only their long names.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        names = [
            name for name, setting in SETTINGS.items() if name not in without and (name == "key" or not setting.secret)
        ]

        @functools.wraps(command)
        def wrapper(verbose: int, quiet: bool, log_format: str | None, file: str | None = None, **given: Any) -> Any:
            log_format = (log_format or variable("log_format") or "text").strip().lower()
            if log_format not in ("text", "json"):
                raise SettingsError("--log-format (TUNNELKIT_LOG_FORMAT) is either text or json.")
            output.configure(verbose, logging.ERROR if quiet else level, log_format == "json")
            for warning in misspelt_variables(SETTINGS):
                output.log.warning("%s", warning)
            settings = {name: value for name in names if (value := given.pop(name)) not in (None, [])}
            if any(values.is_inline_key(key) for key in settings.get("key", ())):
                raise SettingsError("--key takes a path, as others can see arguments. Put key text in TUNNELKIT_KEY.")
            if file:  # A pipe may keep us waiting, so it is read now, before the command takes over the signals.
                entry_names(file)
            return command(flags=Flags(settings, file), **given)

        shared: dict[str, tuple[Any, object]] = {name: (_option(name, short), None) for name in names} | {
            "file": (File, None),
            "verbose": (output.Verbose, 0),
            "quiet": (_Quiet, False),
            "log_format": (_LogFormat, None),
        }
        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "flags"] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for name, (annotation, default) in shared.items()
            if name not in without
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _option(name: str, short: bool) -> Any:
    setting = SETTINGS[name]
    flag = flag_of(name)
    letter = [setting.short] if short and setting.short else []
    group = setting.topic.value
    if not setting.metavar:
        return Annotated[
            bool | None, typer.Option(*letter, f"{flag}/--no-{flag[2:]}", help=setting.help, rich_help_panel=group)
        ]
    option = typer.Option(*letter, flag, metavar=setting.metavar, help=setting.help, rich_help_panel=group)
    return Annotated[list[str] | None, option] if setting.many else Annotated[str | None, option]
