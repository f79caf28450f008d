"""From a user's document to the config entry that is sent. No I/O.

Field names become CamelCase, while the keys that are the user's own are kept. Nothing is dropped, so that the server
sees every misspelt field.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from tunnelkit.consul import keys
from tunnelkit.consul.kinds import Shape, field_at, fold, kind_called
from tunnelkit.consul.origins import at_field
from tunnelkit.errors import SettingsError

Document: TypeAlias = dict[str, Any]
"""A config entry. Its fields depend on its kind, and a caller must be able to index them without a cast."""

MAX_DEPTH = 32
"""This is far deeper than any real entry, and stops one that contains itself well before Python's recursion limit."""

_MAX_EXACT_INTEGER = 2**53
"""Consul keeps the numbers inside Config as 64-bit floats, which round integers above this."""

_SHOWN_KIND = 100
_SHOWN_FIELD = 200
"""Characters of a bad kind, and of a field's place, that a message quotes. That is enough to find them."""

_OUR_FIELDS = ("kind", "name", "namespace", "partition", "config")
"""We look these up ourselves, so they need one spelling even if they were given in capitals."""

_KIND = re.compile(r"[a-z0-9-]{1,100}")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Wanted:
    """An entry that is ready to send. Its namespace and partition are None unless its document names them."""

    kind: str
    name: str
    namespace: str | None
    partition: str | None
    body: Document = field(repr=False)
    given: Mapping[str, object] = field(repr=False)
    """The document as it was written, in which a mistake is looked up."""

    @property
    def label(self) -> str:
        return f"{self.kind}/{self.name}{placement(self.namespace, self.partition)}"


class _Mistake(Exception):
    def __init__(self, where: str, message: str) -> None:
        self.where = where
        self.message = message


def prepare(document: object) -> Wanted:
    """Raises SettingsError for a document that must not be sent, with its file and line if it knows them."""
    if not isinstance(document, Mapping):
        raise SettingsError(f"A config entry is an object with a kind and a name, not {type(document).__name__}.")
    try:
        return _prepare(document)
    except _Mistake as mistake:
        raise SettingsError(at_field(document, mistake.where) + mistake.message) from None


def path(kind: str, name: str | None = None) -> str:
    """Where an entry, or all of a kind, is read. Raises SettingsError for a bad kind or name."""
    if not isinstance(kind, str) or not _KIND.fullmatch(kind):
        raise SettingsError(
            f"Bad kind {str(kind)[:_SHOWN_KIND]!r}: it is lower case with hyphens, as in service-defaults."
        )
    if name is None:
        return f"/v1/config/{kind}"
    only_name = kind_called(kind).only_name
    if only_name not in (None, name):
        raise SettingsError(
            f"{kind} must be named {only_name!r}, not {name!r}: "
            f"under any other name Consul may overwrite {only_name!r}."
        )
    return f"/v1/config/{kind}/{keys.in_url(name, 'config entry name')}"


def placement(namespace: str | None, partition: str | None) -> str:
    """What follows an entry's name to say where it is. It is empty if neither is given."""
    places = [f"{word} {name}" for word, name in (("namespace", namespace), ("partition", partition)) if name]
    return f" ({', '.join(places)})" if places else ""


def _prepare(document: Mapping[str, object]) -> Wanted:
    kind = next((value for key, value in document.items() if fold(str(key)) == "kind"), None)
    if not isinstance(kind, str) or not kind:
        raise _Mistake("Kind", "A config entry needs a Kind, as a string.")
    known = kind_called(kind)
    fields = _Respeller(kind).record(document, "", "", 0)
    body: Document = {key.title() if fold(key) in _OUR_FIELDS else key: value for key, value in fields.items()}

    name = body.pop("Name", None) or known.only_name
    if not isinstance(name, str):
        raise _Mistake("Name" if name else "Kind", "A config entry needs a Name, as a string.")
    if known.has_name_field:
        body["Name"] = name
    try:
        # The path is made only for its checks: an entry that could not be read back must not be written.
        path(kind, name)
    except SettingsError as error:
        raise _Mistake("Name" if _KIND.fullmatch(kind) else "Kind", str(error)) from None
    for where in ("Namespace", "Partition"):
        if not isinstance(body.get(where), str | None):
            _refuse(where, "must be a string")
    if kind == "proxy-defaults" and body.get("Config") is not None:
        _check_config(body["Config"], "Config")
    return Wanted(body["Kind"], name, body.get("Namespace") or None, body.get("Partition") or None, body, document)


class _Respeller:
    """Copies a document of one kind, checking that it is JSON.

    `where` is a value's place as a message gives it, and `path` is its field as the table of kinds names it.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def record(self, fields: Mapping[str, object], where: str, path: str, depth: int) -> dict[str, object]:
        record = {}
        spellings: dict[str, str] = {}
        for key, value in fields.items():
            place = _place(where, key)
            first_spelling = spellings.setdefault(fold(key), key)
            if first_spelling != key:
                _refuse(place, f"is also given as {first_spelling}. Keep one")
            field_path = f"{path}.{fold(key)}"
            shape = field_at(self._kind, field_path).shape
            name = "".join(word[:1].upper() + word[1:] for word in key.split("_"))
            record[name] = self._copy(_shaped(value, shape), shape, place, field_path, depth + 1)
        return record

    def _copy(self, value: object, shape: Shape, where: str, path: str, depth: int) -> object:
        if depth > MAX_DEPTH:
            _refuse(where, f"is nested more than {MAX_DEPTH} deep")
        if isinstance(value, list | tuple):
            return [self._copy(item, shape, f"{where}[{index}]", path, depth + 1) for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            if shape in (Shape.PLAIN, Shape.LIST):
                return self.record(value, where, path, depth)
            inner = Shape.PLAIN if shape is Shape.NAMED else Shape.OPAQUE
            return {key: self._copy(item, inner, _place(where, key), path, depth + 1) for key, item in value.items()}
        if not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
            _refuse(where, "is not a JSON value")
        if isinstance(value, str) and _SURROGATE.search(value):
            _refuse(where, "is not valid Unicode")
        return value


def _shaped(value: object, shape: Shape) -> object:
    """The value in its field's shape. In HCL, one block can be a list, and several can be parts of one object."""
    if shape is Shape.LIST and isinstance(value, Mapping):
        return [value]
    if shape in (Shape.NAMED, Shape.TEXTS) and isinstance(value, list):
        parts = [part for part in value if isinstance(part, Mapping)]
        if len(parts) == len(value):
            return {key: item for part in parts for key, item in part.items()}
    return value


def _place(where: str, key: object) -> str:
    if not isinstance(key, str) or _SURROGATE.search(key):
        _refuse(where or "its top", f"has the key {key!a}, which is not a valid string")
    return f"{where}.{key}".removeprefix(".")


def _check_config(value: object, where: str) -> None:
    """Refuse anything inside Config that Consul would accept and then mishandle."""
    if value is None or value == []:
        _refuse(where, "is null or an empty list, which can crash a Consul server. Leave it out")
    if isinstance(value, dict):
        for key, item in value.items():
            _check_config(item, f"{where}.{key}")
    elif where == "Config":
        _refuse(where, "must be an object, and given once")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict):
                _refuse(where, "is a list of objects, which Consul mangles. Give it as a string of JSON")
            _check_config(item, f"{where}[{index}]")
    elif isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
        _refuse(where, "is too large for Consul to store exactly. Give it as a string")


def _refuse(where: str, problem: str) -> NoReturn:
    place = ascii(where[:_SHOWN_FIELD])[1:-1]
    raise _Mistake(where, f"In the config entry, {place} {problem}.")
