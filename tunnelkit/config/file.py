"""What tunnelkit.toml means: `[defaults]`, a `[tunnels.NAME]` entry for each tunnel, and the variables in them."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tunnelkit.config import values
from tunnelkit.config.document import read_document
from tunnelkit.config.layers import Layer, Source, parse_layer
from tunnelkit.config.settings import SETTINGS
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import ForwardKind, ForwardSpec, local_path, named, parse_forward, parse_gateways
from tunnelkit.model.names import check_tunnel_name, suggestion
from tunnelkit.model.secrets import shown

_ENTRY_KEYS = (*SETTINGS, "gateway", "targets", "autostart")
_DEFAULTS_KEYS = (*SETTINGS, "gateway")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-([^{}]*))?\})?")


@dataclass(frozen=True, repr=False)
class FileEntry:
    """One `[tunnels.NAME]` table, checked, with the `[defaults]` of its file."""

    gateways: tuple[str, ...]
    targets: tuple[ForwardSpec, ...] = ()
    settings: Layer = field(default_factory=dict)
    defaults: Layer = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    """The value of each variable that the two tables use, if it was set."""
    autostart: bool = True


class _Unset(SettingsError):
    """A variable has no value and no default."""


def read_file(
    given: str | None, wanted: Collection[str] = (), environ: Mapping[str, str] = os.environ
) -> dict[str, FileEntry]:
    """Check the whole file, and return its entries. Raises SettingsError.

    Only `[defaults]` and the `wanted` entries need their variables set. In the others, what is unset is left out.
    """
    path, shared_table, tables = read_document(given)
    if not tables:
        raise SettingsError(f"{path} has no tunnels. Add a [tunnels.NAME] table with a gateway and targets.")
    for name, table in tables.items():
        _check_not_dotted(name, table, path)
    for name in wanted:
        if name not in tables:
            raise SettingsError(f"{path} has no tunnel {shown(name)}. It has: {', '.join(map(shown, tables))}.")

    # A project is the same through any link to its folder, so its relative paths must come out the same too.
    folder = os.path.realpath(os.path.dirname(local_path(path)))
    shared_reader = _TableReader(f"[defaults] of {path}", environ, needs_variables=True)
    shared = shared_reader.read(shared_table, _DEFAULTS_KEYS)
    shared_gateway = shared.pop("gateway", None)
    defaults = parse_layer(shared, Source.DEFAULTS, shared_reader.describe, folder)
    entries = {}
    for name, table in tables.items():
        reader = _TableReader(f"{_title(check_tunnel_name(name))} of {path}", environ, name in wanted)
        own = reader.read(table, _ENTRY_KEYS)
        gateway, targets, autostart = (own.pop(key, None) for key in ("gateway", "targets", "autostart"))
        if gateway is None:  # An empty one is an error below, because it must not lead to the default host.
            gateway = shared_gateway
        layer = parse_layer(own, Source.ENTRY, reader.describe, folder)
        try:
            gateways = () if gateway is None else parse_gateways(gateway)
            if not gateways and (name in wanted or "gateway" not in table):
                raise SettingsError('There is no gateway. Add gateway = "user@host".')
            specs = [parse_forward(text, base=folder) for text in _target_texts(targets)]
            named(specs + extra_forwards(defaults | layer))
            variables = shared_reader.used | reader.used
            entries[name] = FileEntry(gateways, tuple(specs), layer, defaults, variables, _autostart(autostart))
        except SettingsError as problem:
            raise SettingsError(f"In {reader.where}: {problem}") from None
    return entries


def read_env(path: str, name: str) -> dict[str, str]:
    """Return an entry's `env` table, laid over that of `[defaults]`. Only the variables in these need to be set."""
    document = read_document(path)
    tables = {"[defaults]": document.defaults, _title(name): document.entries.get(name, {})}
    result: dict[str, str] = {}
    for title, table in tables.items():
        result |= _TableReader(f"{title} of {path}", os.environ, needs_variables=True).read_env(table.get("env", {}))
    return result


def extra_forwards(layer: Layer) -> list[ForwardSpec]:
    """Return the forwards that the `reverse` and `socks` settings ask for."""
    specs = []
    kinds: tuple[ForwardKind, ...] = ("reverse", "socks")
    for kind in kinds:
        choice = layer.get(kind)
        if choice is not None and isinstance(choice.value, tuple):
            specs += [parse_forward(text, kind, choice.folder) for text in choice.value]
    return specs


def _title(name: str) -> str:
    """Return the header of an entry's table, as the file has to spell it."""
    return f'[tunnels."{name}"]' if "." in name else f"[tunnels.{name}]"


def _check_not_dotted(name: str, table: Mapping[str, object], path: str) -> None:
    """Raise SettingsError for `[tunnels.a.b]`, which TOML reads as a table `b` within the entry `a`."""
    for key, value in table.items():
        is_meant_as_key = key.lower().replace("-", "_") in (*_ENTRY_KEYS, "env")
        if isinstance(value, dict) and not is_meant_as_key:
            quoted = shown(f"{name}.{key}").replace("'", '"')
            raise SettingsError(
                f"Unknown table {shown(key)} in the tunnel {shown(name)} of {path}.{suggestion(key.lower(), ['env'])} "
                f"If the dot is part of the tunnel's name, put the name in quotes: [tunnels.{quoted}]."
            )


def _target_texts(targets: object) -> tuple[str, ...]:
    try:
        return () if targets is None else values.several(values.address)(targets)
    except ValueError as problem:
        raise SettingsError(f'Bad value for targets: {problem}. Write targets = ["host:port"].') from None


def _autostart(value: object) -> bool:
    try:
        return value is None or values.boolean(value)
    except ValueError as problem:
        raise SettingsError(f"Bad value {shown(value)} for autostart: {problem}.") from None


@dataclass
class _TableReader:
    """Checks the keys of the table at `where`, and fills in its variables from `environ`."""

    where: str
    environ: Mapping[str, str]
    needs_variables: bool
    """Whether a variable that is unset is an error. Otherwise the value that uses it counts as not written."""
    used: dict[str, str] = field(default_factory=dict)

    def describe(self, key: str) -> str:
        return f"{key} in {self.where}"

    def read(self, table: Mapping[str, object], known: Collection[str]) -> dict[str, object]:
        """Return a table's values by the name of their setting. None stands for a value that is unset."""
        result: dict[str, object] = {}
        for spelling, value in table.items():
            key = spelling.replace("-", "_")
            if key == "env":  # It is only checked here. Its variables matter to the commands that use it.
                _TableReader(self.where, self.environ, needs_variables=False).read_env(value)
            elif key not in known:
                is_misplaced = key in _ENTRY_KEYS
                hint = " It belongs under [tunnels.NAME]." if is_misplaced else suggestion(key.lower(), [*known, "env"])
                raise SettingsError(f"Unknown key {shown(key)} in {self.where}.{hint}")
            elif key in result:
                raise SettingsError(f"{key} is given twice in {self.where}, once with '-' and once with '_'. Keep one.")
            else:
                result[key] = self._value(value, self.describe(key))
        return result

    def read_env(self, table: object) -> dict[str, str]:
        """Return an `env` table as text, without the values that are unset."""
        if not isinstance(table, dict):
            raise SettingsError(
                f'env in {self.where} must be a table, as in [tunnels.NAME.env] with KEY = "value" below it.'
            )
        result = {}
        for key, value in table.items():
            place = self.describe(f"env.{key}")
            if not _VARIABLE_NAME.fullmatch(key):
                raise SettingsError(
                    f"Bad variable name {shown(key)} in env in {self.where}: use letters, digits and '_'."
                )
            if key in _ENTRY_KEYS:  # TOML puts every key below a table's header into that table.
                raise SettingsError(f"{place} is a setting, not a variable. Move it above the env table.")
            if not isinstance(value, str | int) or "\0" in str(value):
                raise SettingsError(f"{place} must be text in quotes with no NUL, a whole number, true or false.")
            if (filled := self._value(str(value).lower() if isinstance(value, int) else value, place)) is not None:
                result[key] = str(filled)
        return result

    def _value(self, value: object, place: str) -> object:
        try:
            return self._filled(value, place)
        except _Unset:
            if self.needs_variables:
                raise
            return None

    def _filled(self, value: object, place: str) -> object:
        def substitute(match: re.Match[str]) -> str:
            name, default = match.groups()
            if match[0] == "$${":
                return "${"
            if not name:
                raise SettingsError(
                    f"{place} has a '${{' that is not ${{VAR}} or ${{VAR:-default}}. Write '$${{' for it."
                )
            if self.environ.get(name):  # An empty variable counts as unset.
                return self.used.setdefault(name, self.environ[name])
            if default is None:
                raise _Unset(f"{place} needs the variable {name}. Set it, or write ${{{name}:-default}}.")
            return default

        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise SettingsError(f"{place} must be a plain value or a list of them, not a table or a list of lists.")
        if isinstance(value, list) and value:
            return [filled for item in value if (filled := self._filled(item, place)) is not None] or None
        if isinstance(value, str) and "${" in value:
            return _VARIABLE.sub(substitute, value) or None
        return value
