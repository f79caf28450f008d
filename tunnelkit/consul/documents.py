"""Config entries as documents: the form to send, and a form in which two can be compared. No I/O.

There is no schema per kind: the server judges fields. There are three sorts of object. Opaque ones are never touched
inside; named maps have the user's keys and records as values; all others are records, whose keys may be spelt in
snake_case or CamelCase. A key is *folded* by removing its underscores and case.
"""

import json
import math
import re
import struct
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NoReturn

from tunnelkit.consul import keys
from tunnelkit.errors import SettingsError

MAX_DEPTH = 32

_OPAQUE = {"config", "meta", "legacymeta", "arguments", "add", "set"}
_NAMED_MAPS = {"subsets", "failover"}
_SET_BY_SERVER = {"createindex", "modifyindex", "hash"}
_DEFAULTS = {"namespace": "default", "partition": "default"}
_DURATION_KEYS = ("timeout", "interval", "ejectiontime")
_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(ns|us|µs|ms|s|m|h)")


def to_send(document: Mapping[str, Any]) -> dict[str, Any]:
    """The document with CamelCase field names, and nothing dropped. Raises SettingsError."""
    if not isinstance(document, Mapping):
        raise SettingsError(f"A config entry is an object with a kind and a name, not {type(document).__name__}.")
    entry: dict[str, Any] = _respelt(document, "", "record", 0)
    entry = {key.title() if _fold(key) in ("kind", "name", "config") else key: value for key, value in entry.items()}
    for required in ("Kind", "Name"):
        if not isinstance(entry.get(required), str) or not entry[required]:
            raise SettingsError(f"A config entry needs a {required}, as a string.")
    path(entry["Kind"], entry["Name"])
    if entry.get("Config") is not None:
        _check_config(entry["Config"], "Config")
    return entry


def path(kind: str, name: str | None = None) -> str:
    """Where an entry, or all of a kind, is read."""
    if not isinstance(kind, str) or not re.fullmatch(r"[a-z0-9-]{1,100}", kind):
        raise SettingsError(f"Bad kind {str(kind)[:100]!r}: it is lower case with hyphens, as in service-defaults.")
    if kind == "proxy-defaults" and name not in (None, "global"):
        raise SettingsError(
            f"proxy-defaults must be named 'global', not {name!r}: under any other name Consul may overwrite 'global'."
        )
    return f"/v1/config/{kind}" + ("" if name is None else "/" + keys.in_url(name, "config entry name"))


class Comparison:
    """A live entry (None if there is none) and a wanted one, each as text that is equal if they mean the same."""

    def __init__(self, live: Mapping[str, Any] | None, wanted: Mapping[str, Any]) -> None:
        self._spellings: dict[str, str] = {}
        self.live = None if live is None else self._text(live)
        self.pruned = False
        """Whether the wanted entry has a field that does not count, and so could be misspelt without showing."""
        self.wanted = self._text(wanted)

    def _text(self, entry: Mapping[str, Any]) -> str:
        entry = {key: value for key, value in entry.items() if _fold(key) not in _SET_BY_SERVER}
        for key, value in entry.items():
            if _fold(key) == "protocol" and isinstance(value, str):
                entry[key] = value.lower()
        plain = self._plain(entry, "record")
        if entry.get("Kind") == "service-intentions":
            self._settle_sources(plain)
        return json.dumps(plain, indent=2, sort_keys=True, ensure_ascii=False) + "\n"

    def _plain(self, value: Any, sort: str) -> Any:
        if isinstance(value, list):
            return [self._plain(item, sort) for item in value]
        if not isinstance(value, dict):
            return int(value) if isinstance(value, float) and value.is_integer() else value
        if sort != "record":
            return {key: self._plain(item, _sort_of(key, sort)) for key, item in value.items()}
        record = {}
        for key, item in value.items():
            folded = _fold(key)
            item = self._plain(_as_stored(folded, item), _sort_of(key, sort))
            if item and item != _DEFAULTS.get(folded):
                record[self._spellings.setdefault(folded, key)] = item
            else:
                self.pruned = True
        return record

    def _settle_sources(self, entry: dict[str, Any]) -> None:
        """The server gives each source of an intention a type and a precedence, and sorts them."""
        sources = entry.get(self._spellings.get("sources", ""))
        if isinstance(sources, list) and all(isinstance(source, dict) for source in sources):
            for source in sources:
                for key in [k for k, v in source.items() if _fold(k) == "precedence" or (k, v) == ("Type", "consul")]:
                    del source[key]
            sources.sort(key=lambda source: json.dumps(source, sort_keys=True))


def _fold(key: str) -> str:
    return key.replace("_", "").lower()


def _sort_of(key: str, parent: str) -> str:
    if parent != "record":
        return "opaque" if parent == "opaque" else "record"
    return "opaque" if _fold(key) in _OPAQUE else "named" if _fold(key) in _NAMED_MAPS else "record"


def _respelt(value: Any, where: str, sort: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        _refuse(where, f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        return [_respelt(item, f"{where}[{n}]", sort, depth + 1) for n, item in enumerate(value)]
    if not isinstance(value, Mapping):
        if not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
            _refuse(where, "is not a JSON value")
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            _refuse(where, "is not valid Unicode")
        return value
    result, seen = {}, dict[str, str]()
    for key, item in value.items():
        if not isinstance(key, str):
            _refuse(where or "its top", f"has the key {key!r}, which is not a string")
        name, inner = key, f"{where}.{key}".removeprefix(".")
        if sort == "record":
            if seen.setdefault(_fold(key), key) != key:
                _refuse(inner, f"is also given as {seen[_fold(key)]}. Keep one")
            name = "".join(word[:1].upper() + word[1:] for word in key.split("_"))
        result[name] = _respelt(item, inner, _sort_of(key, sort), depth + 1)
    return result


def _check_config(value: Any, where: str) -> None:
    if value is None or value == []:
        _refuse(where, "is null or an empty list, which can crash a Consul server. Leave it out")
    if isinstance(value, dict):
        for key, item in value.items():
            _check_config(item, f"{where}.{key}")
    elif where == "Config":
        _refuse(where, "must be an object")
    elif isinstance(value, list):
        for n, item in enumerate(value):
            if isinstance(item, dict):
                _refuse(where, "is a list of objects, which Consul mangles. Give it as a string of JSON")
            _check_config(item, f"{where}[{n}]")
    elif isinstance(value, int) and abs(value) > 2**53:
        _refuse(where, "is too large for Consul to store exactly. Give it as a string")


def _as_stored(folded: str, value: Any) -> Any:
    """A field's value with the changes that the server makes to it."""
    if folded == "methods" and isinstance(value, list):
        return [item.upper() if isinstance(item, str) else item for item in value]
    if folded == "weight" and type(value) in (int, float) and 0 <= value <= 100:
        return math.floor(_single(_single(value) * 100) + 0.5) / 100
    if folded.endswith(_DURATION_KEYS):
        if isinstance(value, str) and (value == "0" or not _DURATION.sub("", value)):
            value = int(sum(Decimal(number) * _NANOSECONDS[unit] for number, unit in _DURATION.findall(value)))
        if type(value) in (int, float) and value:
            return f"{(Decimal(int(value)) / 10**9).normalize():f}s"
    return value


def _single(number: float) -> float:
    """Rounded to 32 bits, in which the server works out weights."""
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _refuse(where: str, problem: str) -> NoReturn:
    raise SettingsError(f"In the config entry, {ascii(where[:200])[1:-1]} {problem}.")
