"""Config entries as documents: the form to send, and a form in which two can be compared. No I/O.

There is no schema per kind: the server judges fields. There are three sorts of object. Opaque ones are never touched
inside; named maps have the user's keys and records as values; all others are records, whose keys may be spelt in
snake_case or CamelCase. A key is *folded* by removing its underscores and case.
"""

import enum
import json
import math
import re
import struct
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NoReturn, TypeAlias, TypeGuard

from tunnelkit.consul import keys
from tunnelkit.errors import SettingsError

Document: TypeAlias = dict[str, Any]
"""A config entry. Its fields depend on its kind, and a caller must be able to index them without a cast."""

MAX_DEPTH = 32
"""This is far deeper than any real entry, and stops one that contains itself well before Python's recursion limit."""

_MAX_EXACT_INTEGER = 2**53
"""Consul keeps the numbers inside Config as 64-bit floats, which round integers above this."""

_MAX_WEIGHT = 100
"""The weights of a splitter are percentages."""

_WEIGHT_STEPS = 100
"""The server rounds a weight to hundredths."""

_SHOWN_KIND = 100
_SHOWN_FIELD = 200
"""Characters of a bad kind, and of a field's place, that a message quotes. That is enough to find them."""

# The keys in these five tables are folded.
_OPAQUE = {"config", "meta", "legacymeta", "arguments", "add", "set"}
_NAMED_MAPS = {"subsets", "failover"}
_SET_BY_SERVER = {"createindex", "modifyindex", "hash"}
_DEFAULTS = {"namespace": "default", "partition": "default"}
_DURATION_KEYS = ("timeout", "interval", "ejectiontime")

_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(ns|us|µs|ms|s|m|h)")
_KIND = re.compile(r"[a-z0-9-]{1,100}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Sort(enum.Enum):
    """The three sorts of object, as the module's docstring describes them."""

    RECORD = enum.auto()
    NAMED_MAP = enum.auto()
    OPAQUE = enum.auto()


def to_send(document: object) -> Document:
    """The document with CamelCase field names, and nothing dropped. Raises SettingsError."""
    if not isinstance(document, Mapping):
        raise SettingsError(f"A config entry is an object with a kind and a name, not {type(document).__name__}.")
    entry: Document = {}
    for key, value in _respelt_object(document.items(), "", _Sort.RECORD, 0).items():
        # We look these three up ourselves, so they need one spelling even if they were given in capitals.
        if _fold(key) in ("kind", "name", "config"):
            key = key.title()
        entry[key] = value
    for required in ("Kind", "Name"):
        if not isinstance(entry.get(required), str) or not entry[required]:
            raise SettingsError(f"A config entry needs a {required}, as a string.")
    # The path is made only for its checks: an entry that could not be read back must not be written.
    path(entry["Kind"], entry["Name"])
    if entry.get("Config") is not None:
        _check_config(entry["Config"], "Config")
    return entry


def path(kind: str, name: str | None = None) -> str:
    """Where an entry, or all of a kind, is read. Raises SettingsError for a bad kind or name."""
    if not isinstance(kind, str) or not _KIND.fullmatch(kind):
        raise SettingsError(
            f"Bad kind {str(kind)[:_SHOWN_KIND]!r}: it is lower case with hyphens, as in service-defaults."
        )
    if kind == "proxy-defaults" and name not in (None, "global"):
        raise SettingsError(
            f"proxy-defaults must be named 'global', not {name!r}: under any other name Consul may overwrite 'global'."
        )
    if name is None:
        return f"/v1/config/{kind}"
    return f"/v1/config/{kind}/{keys.in_url(name, 'config entry name')}"


class Comparison:
    """Holds a live entry (None if there is none) and a wanted one, each as text that is equal if they mean the same."""

    live: str | None
    wanted: str
    pruned: bool
    """Whether the wanted entry has a field that does not count, and so could be misspelt without showing."""

    def __init__(self, live: Mapping[str, object] | None, wanted: Mapping[str, object]) -> None:
        # Each folded key keeps the first spelling that is seen. The live entry goes first, so that is the server's.
        self._spellings: dict[str, str] = {}
        self.live = None
        if live is not None:
            self.live = self._text(live)
        # This is set only now, because what was dropped from the live entry does not matter.
        self.pruned = False
        self.wanted = self._text(wanted)

    @property
    def same(self) -> bool:
        return self.live == self.wanted

    def _text(self, entry: Mapping[str, object]) -> str:
        fields: dict[str, object] = {}
        for key, value in entry.items():
            if _fold(key) == "protocol" and isinstance(value, str):
                fields[key] = value.lower()
            elif _fold(key) not in _SET_BY_SERVER:
                fields[key] = value
        record = self._normal_record(fields)
        if entry.get("Kind") == "service-intentions":
            sources_key = self._spellings.get("sources", "")
            _normalise_sources(record.get(sources_key))
        return json.dumps(record, indent=2, sort_keys=True, ensure_ascii=False) + "\n"

    def _normal(self, value: object, sort: _Sort) -> object:
        """A copy of the value in the one form that all values with its meaning share."""
        if isinstance(value, list):
            return [self._normal(item, sort) for item in value]
        if isinstance(value, dict):
            if sort is _Sort.RECORD:
                return self._normal_record(value)
            return {key: self._normal(item, _sort_of(key, sort)) for key, item in value.items()}
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return value

    def _normal_record(self, fields: Mapping[str, object]) -> dict[str, object]:
        """The fields as the server would store them, without those that are empty or at their default."""
        record = {}
        for key, value in fields.items():
            folded = _fold(key)
            normal = self._normal(_as_stored(folded, value), _sort_of(key, _Sort.RECORD))
            if normal and normal != _DEFAULTS.get(folded):
                spelling = self._spellings.setdefault(folded, key)
                record[spelling] = normal
            else:
                self.pruned = True
        return record


def _normalise_sources(sources: object) -> None:
    """Undo, in place, what the server does to an intention's sources: it adds a type and a precedence, and sorts."""
    if not isinstance(sources, list) or not all(isinstance(source, dict) for source in sources):
        return
    for source in sources:
        for key, value in list(source.items()):
            if _fold(key) == "precedence" or (key == "Type" and value == "consul"):
                del source[key]
    sources.sort(key=lambda source: json.dumps(source, sort_keys=True))


def _fold(key: str) -> str:
    return key.replace("_", "").lower()


def _sort_of(key: str, parent: _Sort) -> _Sort:
    """The sort of the objects that are found under `key` in an object of the sort `parent`."""
    if parent is _Sort.OPAQUE:
        return _Sort.OPAQUE
    if parent is _Sort.NAMED_MAP:
        return _Sort.RECORD
    if _fold(key) in _OPAQUE:
        return _Sort.OPAQUE
    if _fold(key) in _NAMED_MAPS:
        return _Sort.NAMED_MAP
    return _Sort.RECORD


def _respelt(value: object, where: str, sort: _Sort, depth: int) -> object:
    """A copy of the value with its records' keys in CamelCase. Raises SettingsError at `where` if it is not JSON."""
    if depth > MAX_DEPTH:
        _refuse(where, f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        return [_respelt(item, f"{where}[{index}]", sort, depth + 1) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        return _respelt_object(value.items(), where, sort, depth)
    if not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
        _refuse(where, "is not a JSON value")
    if isinstance(value, str) and _SURROGATE.search(value):
        _refuse(where, "is not valid Unicode")
    return value


def _respelt_object(items: Iterable[tuple[object, object]], where: str, sort: _Sort, depth: int) -> dict[str, object]:
    result = {}
    spellings: dict[str, str] = {}
    for key, item in items:
        if not isinstance(key, str):
            _refuse(where or "its top", f"has the key {key!r}, which is not a string")
        place = f"{where}.{key}".removeprefix(".")
        name = key
        if sort is _Sort.RECORD:
            first_spelling = spellings.setdefault(_fold(key), key)
            if first_spelling != key:
                _refuse(place, f"is also given as {first_spelling}. Keep one")
            name = "".join(word[:1].upper() + word[1:] for word in key.split("_"))
        result[name] = _respelt(item, place, _sort_of(key, sort), depth + 1)
    return result


def _check_config(value: object, where: str) -> None:
    """Raise SettingsError for anything inside Config that Consul would accept and then mishandle."""
    if value is None or value == []:
        _refuse(where, "is null or an empty list, which can crash a Consul server. Leave it out")
    if isinstance(value, dict):
        for key, item in value.items():
            _check_config(item, f"{where}.{key}")
    elif where == "Config":
        _refuse(where, "must be an object")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict):
                _refuse(where, "is a list of objects, which Consul mangles. Give it as a string of JSON")
            _check_config(item, f"{where}[{index}]")
    elif isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
        _refuse(where, "is too large for Consul to store exactly. Give it as a string")


def _as_stored(folded: str, value: object) -> object:
    """A field's value with the changes that the server makes to it."""
    if folded == "methods" and isinstance(value, list):
        return [item.upper() if isinstance(item, str) else item for item in value]
    if folded == "weight" and _is_number(value) and 0 <= value <= _MAX_WEIGHT:
        steps = _single(_single(value) * _WEIGHT_STEPS)
        # The server rounds a half up, whereas `round` would round it to even.
        return math.floor(steps + 0.5) / _WEIGHT_STEPS
    if folded.endswith(_DURATION_KEYS):
        return _normal_duration(value)
    return value


def _normal_duration(value: object) -> object:
    """A duration, in Go's notation or in nanoseconds, as text in seconds. Zero is 0; anything else is left as it is."""
    if isinstance(value, str) and (value == "0" or not _DURATION.sub("", value)):
        value = int(sum(Decimal(number) * _NANOSECONDS[unit] for number, unit in _DURATION.findall(value)))
    if _is_number(value) and value:
        seconds = Decimal(int(value)) / _NANOSECONDS["s"]
        return f"{seconds.normalize():f}s"
    return value


def _is_number(value: object) -> TypeGuard[float]:
    """Whether JSON would call it a number. `isinstance` would count True and False too."""
    return type(value) in (int, float)


def _single(number: float) -> float:
    """The number rounded to 32 bits, in which the server works out weights."""
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _refuse(where: str, problem: str) -> NoReturn:
    place = ascii(where[:_SHOWN_FIELD])[1:-1]
    raise SettingsError(f"In the config entry, {place} {problem}.")
