"""Gathering a plan from arguments, the file and the environment. The first source that gives a setting wins."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from tunnelkit.config.environment import PREFIX, secret_variable, variable
from tunnelkit.config.file import TunnelTable, extra_forwards, read_file
from tunnelkit.config.finding import real_path
from tunnelkit.config.layers import Layer, Source, parse_layer
from tunnelkit.config.plan import Plan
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
    """Constructed from a layer for each source but the environment. Its extras are then the choices that win."""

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
        return (
            InitSettingsSource(settings_cls, layers[Source.ARGUMENT]),
            InitSettingsSource(settings_cls, layers[Source.MODEL]),
            InitSettingsSource(settings_cls, layers[Source.ENTRY]),
            _Environment(settings_cls),
            InitSettingsSource(settings_cls, layers[Source.DEFAULTS]),
        )


def make_plan(
    gateway: str | Sequence[str],
    targets: Sequence[str] = (),
    arguments: Mapping[str, object] | None = None,
    *,
    settings: TunnelSettings | None = None,
    file: str | None = None,
    origin: Callable[[str], str] = "the argument {}".format,
) -> Plan:
    """Raises SettingsError. `gateway` may be `@NAME`, an entry of `file`; `targets` are then added to its own.

    `origin` says how one of the `arguments` was spelt.
    """
    name = None
    if isinstance(gateway, str) and gateway.startswith("@"):
        name = check_tunnel_name(gateway[1:])
        table = read_file(file, [name])[name]
    elif file is not None:
        raise SettingsError("A file was given, but none of its tunnels. Write @NAME in place of the gateway.")
    else:
        table = TunnelTable(parse_gateways(gateway), (), {}, {})

    layers: dict[str, Layer] = {
        Source.ENTRY: _in_address(table.gateways) | table.settings,
        Source.ARGUMENT: parse_layer(arguments or {}, Source.ARGUMENT, origin),
        Source.MODEL: _set_fields(settings),
        Source.DEFAULTS: table.defaults,
    }
    winners = cast(Layer, _Winners(**layers).model_extra)
    chosen = {setting: winners[setting] for setting in SETTINGS if setting in winners}
    specs = named([*table.targets, *map(parse_forward, targets), *extra_forwards(chosen)])
    return Plan(
        gateways=table.gateways,
        forwards=tuple(specs),
        settings=TunnelSettings().model_copy(update={setting: choice.value for setting, choice in chosen.items()}),
        origins={setting: choice.origin for setting, choice in chosen.items()},
        name=name,
        file=None if name is None else real_path(file),
        entry=name,
        typed=tuple(spec.name for spec in specs[len(table.targets) :][: len(targets)]),
        has_env=table.has_env,
    )


def _in_address(gateways: Sequence[str]) -> Layer:
    if len(gateways) > 1:  # Then each has its own: see `Plan.through`.
        return {}
    address = parse_gateway(gateways[0])
    return parse_layer({"user": address.user, "port": address.port}, Source.ENTRY, lambda _: "the gateway's address")


def _set_fields(settings: TunnelSettings | None) -> Layer:
    """They are checked again, because `model_copy` and `model_construct` let anything in."""
    if settings is None:
        return {}
    if not isinstance(settings, TunnelSettings):
        raise SettingsError("`settings` takes a TunnelSettings. Pass a dict as keywords, with **.")
    given = {name: getattr(settings, name) for name in SETTINGS if name in settings.model_fields_set}
    return parse_layer(given, Source.MODEL, "settings.{}".format)
