"""Gathering a plan from arguments, the file and the environment. The first source that gives a setting wins."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from tunnelkit.config.environment import PREFIX, secret_variable, variable
from tunnelkit.config.file import FileEntry, extra_forwards, read_file
from tunnelkit.config.layers import Layer, Source, parse_layer
from tunnelkit.config.plan import CONSUL_PREFIX, Plan
from tunnelkit.config.project import real_path
from tunnelkit.config.settings import SETTINGS, TunnelSettings
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import named, parse_forward, parse_gateway, parse_gateways
from tunnelkit.model.names import check_tunnel_name


class _Environment(PydanticBaseSettingsSource):
    """The TUNNELKIT_* variables. All are checked, also those that another source overrides."""

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[str | None, str, bool]:
        if SETTINGS[field_name].secret:
            return *secret_variable(field_name), False
        return variable(field_name), PREFIX + field_name.upper(), False

    def __call__(self) -> Layer:
        found = {name: self.get_field_value(field, name) for name, field in TunnelSettings.model_fields.items()}
        given = {name: value for name, (value, _, _) in found.items()}
        return parse_layer(given, Source.ENVIRONMENT, lambda name: found[name][1])


class _Winners(BaseSettings):
    """Ranks the sources. It is given a layer for each but the environment, and its extras are the choices that win."""

    model_config = SettingsConfigDict(extra="allow", case_sensitive=True)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        layers = init_settings()
        return tuple(
            InitSettingsSource(settings_cls, layers[source]) if source in layers else _Environment(settings_cls)
            for source in Source
        )


def make_plan(
    gateway: str | Sequence[str],
    targets: Sequence[str] = (),
    arguments: Mapping[str, object] | None = None,
    *,
    settings: TunnelSettings | None = None,
    file: str | None = None,
    origin: Callable[[str], str] = "the argument {}".format,
    environ: Mapping[str, str] = os.environ,
) -> Plan:
    """Return the plan that these sources add up to. Raises SettingsError.

    `gateway` may be `@NAME`, an entry of `file`, and `targets` are then added to the entry's own. `origin` says how one
    of the `arguments` was spelt. `environ` gives the file's variables and Consul's, but not the TUNNELKIT_* ones.
    """
    name = None
    if isinstance(gateway, str) and gateway.startswith("@"):
        name = check_tunnel_name(gateway[1:])
        entry = read_file(file, [name], environ)[name]
    elif file is not None:
        raise SettingsError("A file was given, but none of its tunnels. Write @NAME in place of the gateway.")
    else:
        entry = FileEntry(parse_gateways(gateway))

    layers: dict[str, Layer] = {
        Source.ENTRY: _in_address(entry.gateways) | entry.settings,
        Source.ARGUMENT: parse_layer(arguments or {}, Source.ARGUMENT, origin),
        Source.MODEL: _set_fields(settings),
        Source.DEFAULTS: entry.defaults,
    }
    winners = cast(Layer, _Winners(**layers).model_extra)
    chosen = {setting: winners[setting] for setting in SETTINGS if setting in winners}
    specs = named([*entry.targets, *map(parse_forward, targets), *extra_forwards(chosen)])
    return Plan(
        gateways=entry.gateways,
        forwards=tuple(specs),
        settings=TunnelSettings().model_copy(update={setting: choice.value for setting, choice in chosen.items()}),
        origins={setting: choice.origin for setting, choice in chosen.items()},
        name=name,
        file=None if name is None else real_path(file),
        entry=name,
        typed=tuple(spec.name for spec in specs[len(entry.targets) :][: len(targets)]),
        variables={**entry.variables, **{key: environ[key] for key in environ if key.startswith(CONSUL_PREFIX)}},
    )


def _in_address(gateways: Sequence[str]) -> Layer:
    """Return the user and port of a lone gateway's address. Of several, each keeps its own: see `Plan.through`."""
    if len(gateways) > 1:
        return {}
    address = parse_gateway(gateways[0])
    return parse_layer({"user": address.user, "port": address.port}, Source.ENTRY, lambda _: "the gateway's address")


def _set_fields(settings: TunnelSettings | None) -> Layer:
    """Return the fields that were set. They are checked again, because `model_copy` lets anything in."""
    if settings is None:
        return {}
    if not isinstance(settings, TunnelSettings):
        raise SettingsError("`settings` takes a TunnelSettings. Pass a dict as keywords, with **.")
    given = {name: getattr(settings, name) for name in SETTINGS if name in settings.model_fields_set}
    return parse_layer(given, Source.MODEL, "settings.{}".format)
