"""tunnelkit.toml: `[defaults]`, and a `[tunnels.NAME]` table for each tunnel."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import webencodings

from tunnelkit.config import values
from tunnelkit.config.finding import DEFAULT_FILE, check_owners, find_file
from tunnelkit.config.layers import Layer, Source, parse_layer
from tunnelkit.config.settings import SETTINGS
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import ForwardKind, ForwardSpec, local_path, named, parse_forward, parse_gateways
from tunnelkit.model.names import check_tunnel_name, suggestion
from tunnelkit.model.secrets import shown

FORMAT_VERSION = 1
MAX_FILE = 1024 * 1024
MAX_KEY_PARTS = 16
"""The most parts that a dotted key may have. tomllib needs time and memory in the square of that number."""
MAX_ITEMS = 100_000
"""The most keys, tables and lists that a file may have. tomllib needs about 1 KiB for each table."""

# Each alternative also matches a string that is never closed, so the search never backtracks.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]+|\\.?|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.?)*"?'
    r"|'{3}(?:[^']+|'(?!''))*'{0,5}|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)
_LONG_KEY = re.compile(r"\.[^.=,\n]*" * MAX_KEY_PARTS)
_TYPOGRAPHY = re.compile("[\u00a0\u2000-\u200f\u2018-\u201f\u202f\u3000\ufeff]")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-([^{}]*))?\})?")


@dataclass(frozen=True, repr=False)
class TunnelTable:
    """One `[tunnels.NAME]`, with the `[defaults]` of its file."""

    gateways: tuple[str, ...]
    targets: tuple[ForwardSpec, ...]
    settings: Layer
    defaults: Layer
    has_env: bool = False


class _Unset(SettingsError):
    """A variable with no value and no default."""


class NoSuchEntry(SettingsError):
    """The file can be read, and has no tunnel of that name."""


def read_file(path: str | None, wanted: Collection[str] = (), needs_entries: bool = True) -> dict[str, TunnelTable]:
    """The `wanted` entries, or all. The whole file must be valid, but other entries' variables may be unset."""
    is_named = bool(path)
    path = find_file(path) or DEFAULT_FILE
    document = _load(path, is_named)
    _check_keys(document, ("version", "defaults", "tunnels"), path)
    if document.get("version", FORMAT_VERSION) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise SettingsError(f"{path}: this tunnelkit reads only version = {FORMAT_VERSION}. Upgrade tunnelkit.")
    tunnels = _table(document.get("tunnels", {}), f"tunnels in {path}")
    if not tunnels:
        raise SettingsError(f"{path} has no tunnels. Add a [tunnels.NAME] table with a gateway and targets.")
    for name, table in tunnels.items():
        if not isinstance(table, dict):
            raise SettingsError(f"{shown(name)} is directly under [tunnels] in {path}. Put it under [tunnels.NAME].")
    for name in wanted:
        if name not in tunnels:
            raise NoSuchEntry(f"{path} has no tunnel {shown(name)}. It has: {', '.join(map(shown, tunnels))}.")

    folder = os.path.dirname(local_path(path))
    where = f"[defaults] of {path}"
    shared = _read_table(document.get("defaults", {}), ("gateway",), where, needed=True)
    shared_gateway = shared.pop("gateway", None)
    defaults = _layer(shared, Source.DEFAULTS, where, folder)
    entries = {}
    for name, table in tunnels.items():
        where = f"[tunnels.{check_tunnel_name(name)}] of {path}"
        needed = needs_entries and (not wanted or name in wanted)
        given = _read_table(table, ("gateway", "targets"), where, needed)
        targets = given.pop("targets", None)
        gateway = given.pop("gateway", None)
        if gateway is None:  # An empty one is an error below: it must not lead to the default host.
            gateway = shared_gateway
        layer = _layer(given, Source.ENTRY, where, folder)
        try:
            gateways = () if gateway is None else parse_gateways(gateway)
            if not gateways and (needed or "gateway" not in _table(table, where)):
                raise SettingsError('There is no gateway. Add gateway = "user@host".')
            specs = [parse_forward(text, base=folder) for text in _target_texts(targets)]
            named(specs + extra_forwards(defaults | layer))
        except SettingsError as problem:
            raise SettingsError(f"In {where}: {problem}") from None
        if needed:
            has_env = any("env" in _table(each, where) for each in (table, document.get("defaults", {})))
            entries[name] = TunnelTable(gateways, tuple(specs), layer, defaults, has_env)
    return entries


def check_file(path: str | None) -> None:
    """Raise SettingsError for a mistake in the file. No entry needs its variables set."""
    read_file(path, needs_entries=False)


def entry_names(path: str | None = None) -> list[str]:
    """The names in the file, for a hint. There are none if it cannot be read."""
    try:
        return list(_table(_load(find_file(path) or DEFAULT_FILE).get("tunnels", {}), "tunnels"))
    except SettingsError:
        return []


def read_env(path: str, name: str) -> dict[str, str]:
    """An entry's `env` table, over that of `[defaults]`. Only the variables that these two use need to be set."""
    document = _load(path)
    entry = _table(document.get("tunnels", {}), f"tunnels in {path}").get(name, {})
    tables = {f"[defaults] of {path}": document.get("defaults", {}), f"[tunnels.{name}] of {path}": entry}
    result: dict[str, str] = {}
    for where, table in tables.items():
        result |= _read_env(_table(table, where).get("env", {}), where, needed=True)
    return result


def extra_forwards(layer: Layer) -> list[ForwardSpec]:
    """The forwards that the `reverse` and `socks` settings ask for."""
    specs = []
    kinds: tuple[ForwardKind, ...] = ("reverse", "socks")
    for kind in kinds:
        choice = layer.get(kind)
        if choice is not None and isinstance(choice.value, tuple):
            specs += [parse_forward(text, kind, choice.folder) for text in choice.value]
    return specs


def _target_texts(targets: object) -> tuple[str, ...]:
    try:
        return () if targets is None else values.several(values.address)(targets)
    except ValueError as problem:
        raise SettingsError(f'Bad value for targets: {problem}. Write targets = ["host:port"].') from None


def _layer(given: Mapping[str, object], source: Source, where: str, folder: str) -> Layer:
    return parse_layer(given, source, lambda key: f"{key} in {where}", folder)


def _load(path: str, is_named: bool = True) -> dict[str, object]:
    try:
        with open(local_path(path), "rb") as file:
            if not is_named:  # In a shared folder, another user may have put a file here since the search.
                check_owners(path, [os.fstat(file.fileno()).st_uid])
            data = file.read(MAX_FILE + 1)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise SettingsError(
            f"Cannot read {shown(path)} to find the tunnel: {why}. Name the file with -f (`file` in Python)."
        ) from None
    if len(data) > MAX_FILE:
        raise SettingsError(f"{path} is larger than {MAX_FILE} bytes, so it is not a tunnelkit.toml.")
    try:
        text = webencodings.decode(data, "utf-8", "strict")[0]
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        check_cost(text, path)
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"line {line} is not UTF-8. Save the file as UTF-8"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
        at = re.search(r"at line (\d+)", problem)
        if at and _TYPOGRAPHY.search(text.split("\n")[int(at[1]) - 1]):
            problem += ". That line has a curly quote or an invisible character, as text from a web page may: retype it"
    # Raised out here: both errors above carry the whole document, secrets and all.
    raise SettingsError(f"{path} is not valid TOML: {problem}.")


def check_cost(text: str, path: str) -> None:
    """Raise SettingsError for TOML that would take tomllib many seconds or hundreds of megabytes to parse."""
    structure = _STRING_OR_COMMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    if found := _LONG_KEY.search(structure):
        line = structure.count("\n", 0, found.start()) + 1
        raise SettingsError(
            f"{path} is nested too deeply: line {line} has a key of more than {MAX_KEY_PARTS} dotted parts. "
            "If that is a value, put it in quotes."
        )
    if sum(map(structure.count, ".=[{")) > MAX_ITEMS:
        raise SettingsError(f"{path} has more than {MAX_ITEMS} keys, tables and lists. Split it into several files.")


def _table(value: object, where: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise SettingsError(f"{where} must be a table, as in [tunnels.NAME] or [defaults].")
    return value


def _check_keys(keys: Collection[str], known: Collection[str], where: str) -> None:
    for key in keys:
        if key not in known:
            misplaced = key.replace("-", "_") in (*SETTINGS, "gateway", "targets")
            hint = " It belongs under [tunnels.NAME]." if misplaced else suggestion(key.strip().lower(), known)
            raise SettingsError(f"Unknown key {shown(key)} in {where}.{hint}")


def _read_table(table: object, extra_keys: tuple[str, ...], where: str, needed: bool) -> dict[str, object]:
    """A table's values by setting name, with variables filled in. None stands for a value that is unset."""
    result: dict[str, object] = {}
    for spelling, value in _table(table, where).items():
        key = spelling.replace("-", "_")
        _check_keys([key], (*SETTINGS, *extra_keys, "env"), where)
        if key == "env":
            _read_env(value, where, needed=False)
            continue
        if key in result:
            raise SettingsError(f"{key} is given twice in {where}, once with '-' and once with '_'. Keep one.")
        try:
            result[key] = _filled(value, f"{key} in {where}")
        except _Unset:
            if needed:
                raise
            result[key] = None
    return result


def _read_env(table: object, where: str, needed: bool) -> dict[str, str]:
    if not isinstance(table, dict):
        raise SettingsError(f'env in {where} must be a table, as in [tunnels.NAME.env] with KEY = "value" below it.')
    result = {}
    for key, value in table.items():
        if not _VARIABLE_NAME.fullmatch(key):
            raise SettingsError(f"Bad variable name {shown(key)} in env in {where}: use letters, digits and '_'.")
        place = f"env.{key} in {where}"
        if key in (*SETTINGS, "gateway", "targets"):  # TOML puts every key below a table's header into that table.
            raise SettingsError(f"{place} is a setting, not a variable. Move it above the env table.")
        if not isinstance(value, str | int) or "\0" in str(value):
            raise SettingsError(f"{place} must be text in quotes with no NUL, a whole number, true or false.")
        try:
            filled = _filled(str(value).lower() if isinstance(value, int) else value, place)
        except _Unset:
            if needed:
                raise
        else:
            if filled is not None:
                result[key] = str(filled)
    return result


def _filled(value: object, where: str) -> object:
    def substitute(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not match[1]:
            raise SettingsError(f"{where} has a '${{' that is not ${{VAR}} or ${{VAR:-default}}. Write '$${{' for it.")
        result = os.environ.get(match[1]) or match[2]
        if result is None:
            raise _Unset(f"{where} needs the variable {match[1]}. Set it, or write ${{{match[1]}:-default}}.")
        return result

    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise SettingsError(f"{where} must be a plain value or a list of them, not a table or a list of lists.")
    if isinstance(value, list) and value:
        return [filled for item in value if (filled := _filled(item, where)) is not None] or None
    if isinstance(value, str) and "${" in value:
        return _VARIABLE.sub(substitute, value) or None  # an empty variable counts as unset
    return value
