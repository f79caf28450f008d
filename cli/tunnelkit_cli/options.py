"""The options that commands share, declared once. Their flags are derived from the fields of TunnelSettings."""

import functools
import inspect
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunnelkit.config import values
from tunnelkit.config.environment import misspelt_variables, variable
from tunnelkit.config.plan import Plan
from tunnelkit.config.settings import CHAIN_SETTINGS, LOGIN_SETTINGS, SETTINGS, TRUST_SETTINGS
from tunnelkit.config.sources import make_plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.names import check_tunnel_name
from tunnelkit_cli import output
from tunnelkit_cli.help import FILE_AND_LOG

if TYPE_CHECKING:
    from tunnelkit.service.wanted import TunnelChoice

log = logging.getLogger("tunnelkit.cli")

Gateway = Annotated[
    str,
    typer.Argument(
        metavar="GATEWAY", help="[user@]host[:port], an ssh_config alias, several with commas, or @NAME from the file."
    ),
]
Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="TARGET", help="[NAME=][[ADDR:]PORT:]HOST:PORT; a socket's path on either side; consul://SERVICE."
    ),
]
Local = Annotated[list[str] | None, typer.Option("-L", metavar="[ADDR:]PORT:HOST:PORT", help="A target, as in ssh.")]
Name = Annotated[str | None, typer.Option("--name", metavar="NAME", help="Name the tunnel; it remembers its ports.")]
File = Annotated[
    str | None, typer.Option("-f", "--file", metavar="FILE", help="The tunnelkit.toml.", rich_help_panel=FILE_AND_LOG)
]
Detach = Annotated[bool, typer.Option("--detach", help="Return once ready, and leave it running in the background.")]
Health = Annotated[
    str | None, typer.Option("--health", metavar="[ADDR:]PORT", help="Serve /healthz, /readyz, /status and /metrics.")
]
_Quiet = Annotated[bool, typer.Option("-q", "--quiet", help="Log only errors.", rich_help_panel=FILE_AND_LOG)]
_LogFormat = Annotated[str | None, typer.Option(metavar="FORMAT", help="text or json.", rich_help_panel=FILE_AND_LOG)]

LISTENER_SETTINGS = (
    "bind",
    "allow",
    "reverse",
    "socks",
    "max_connections",
    "check",
    "drain",
    "idle_timeout",
    "on_demand",
    "consul_addr",
)
"""Those that mean nothing to a command that opens no port."""

_HELP_GROUPS = {
    "Gateway": CHAIN_SETTINGS,
    "Login": LOGIN_SETTINGS,
    "Host keys": TRUST_SETTINGS,
    "Listeners": LISTENER_SETTINGS,
}
"""Every other setting is shown under "The link"."""


@dataclass(frozen=True, repr=False)
class Flags:
    """The shared options as they were given."""

    settings: dict[str, object]
    file: str | None

    def plan(self, gateway: str, targets: Sequence[str] = ()) -> Plan:
        return make_plan(gateway, targets, self.settings, file=self.file, origin=flag_of)

    def choice(self, gateway: str, uses_forwards: bool = False) -> "TunnelChoice":
        """For `@NAME`, the running tunnel if it will do. Otherwise, and for any other gateway, a login."""
        from tunnelkit.service.wanted import FromEntry, TunnelChoice

        name = check_tunnel_name(gateway[1:]) if gateway.startswith("@") else None
        plan = functools.partial(self.plan, gateway)
        return TunnelChoice(name, FromEntry(plan, self.file, self.settings, flag_of, uses_forwards), plan)


def flag_of(name: str) -> str:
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
                log.warning("%s", warning)
            settings = {name: value for name in names if (value := given.pop(name)) not in (None, [])}
            if any(values.is_inline_key(key) for key in settings.get("key", ())):
                raise SettingsError("--key takes a path, as others can see arguments. Put key text in TUNNELKIT_KEY.")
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
    group = next((title for title, names in _HELP_GROUPS.items() if name in names), "The link")
    if not setting.metavar:
        return Annotated[
            bool | None, typer.Option(*letter, f"{flag}/--no-{flag[2:]}", help=setting.help, rich_help_panel=group)
        ]
    option = typer.Option(*letter, flag, metavar=setting.metavar, help=setting.help, rich_help_panel=group)
    return Annotated[list[str] | None, option] if setting.many else Annotated[str | None, option]
