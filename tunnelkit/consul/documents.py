"""Turning a user's document into the config entry that is sent. This module does no I/O.

Field names become CamelCase, while the keys that are the user's own are kept. Nothing is dropped, so that the server
sees every misspelt field.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias
from urllib.parse import quote

from tunnelkit.consul.keys import checked
from tunnelkit.consul.kinds import Shape, field_at, fold, kind_called
from tunnelkit.consul.origins import at_field
from tunnelkit.errors import SettingsError

Document: TypeAlias = dict[str, Any]
"""A config entry. Its fields depend on its kind, and a caller must be able to index them without a cast."""

MAX_DEPTH = 32
"""How deep an entry may nest. The limit stops one that contains itself well before Python's recursion limit."""

_OUR_FIELDS = ("kind", "name", "namespace", "partition", "config")
"""The fields that we look up ourselves. They need one spelling, even if they were given in capitals."""

_KIND = re.compile(r"[a-z0-9-]{1,100}")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class PreparedEntry:
    """An entry that is ready to send. Its namespace and partition are None unless its document names them."""

    kind: str
    name: str
    namespace: str | None
    partition: str | None
    body: Document = field(repr=False)
    given: Mapping[str, object] = field(repr=False)
    """The document as it was written, in which the line of a mistake is looked up."""

    @property
    def label(self) -> str:
        """What messages and diffs call the entry."""
        return f"{self.kind}/{self.name}{placement(self.namespace, self.partition)}"


def prepare(document: object) -> PreparedEntry:
    """Check a document and respell it for Consul. Raises SettingsError, with the file and line if it knows them."""
    if not isinstance(document, Mapping):
        raise SettingsError(f"A config entry is an object with a kind and a name, not {type(document).__name__}.")
    kind = next((value for key, value in document.items() if fold(str(key)) == "kind"), None)
    if not isinstance(kind, str) or not kind:
        raise SettingsError(f"{at_field(document, 'Kind')}A config entry needs a Kind, as a string.")
    respeller = _Respeller(kind, document)
    fields = respeller.record(document, "", "", 0)
    body: Document = {key.title() if fold(key) in _OUR_FIELDS else key: value for key, value in fields.items()}

    name = body.pop("Name", None) or kind_called(kind).only_name
    if not isinstance(name, str):
        raise SettingsError(
            f"{at_field(document, 'Name' if name else 'Kind')}A config entry needs a Name, as a string."
        )
    if kind_called(kind).has_name_field:
        body["Name"] = name
    try:
        # The path is made only for its checks: an entry that could not be read back must not be written.
        config_path(kind, name)
    except SettingsError as error:
        raise SettingsError(f"{at_field(document, 'Name' if _KIND.fullmatch(kind) else 'Kind')}{error}") from None
    for where in ("Namespace", "Partition"):
        if not isinstance(body.get(where), str | None):
            respeller.refuse(where, "must be a string")
    if kind == "proxy-defaults" and body.get("Config") is not None:
        respeller.check_proxy_config(body["Config"], "Config")
    return PreparedEntry(kind, name, body.get("Namespace") or None, body.get("Partition") or None, body, document)


def config_path(kind: str, name: str | None = None) -> str:
    """Return the URL path of an entry, or of all of a kind. Raises SettingsError for a bad kind or name."""
    if not isinstance(kind, str) or not _KIND.fullmatch(kind):
        raise SettingsError(f"Bad kind {str(kind)[:100]!r}: it is lower case with hyphens, as in service-defaults.")
    if name is None:
        return f"/v1/config/{kind}"
    if (only_name := kind_called(kind).only_name) not in (None, name):
        raise SettingsError(
            f"{kind} must be named {only_name!r}, not {name!r}: "
            f"under any other name Consul may overwrite {only_name!r}."
        )
    return f"/v1/config/{kind}/{quote(checked(name, 'config entry name'))}"


def placement(namespace: str | None, partition: str | None) -> str:
    """Return the words that follow an entry's name to say where it is. They are empty if neither place is given."""
    places = [f"{word} {name}" for word, name in (("namespace", namespace), ("partition", partition)) if name]
    return f" ({', '.join(places)})" if places else ""


@dataclass(repr=False)
class _Respeller:
    """Copies one document with Consul's spelling of its fields, and refuses what must not be sent.

    In its methods, `where` is a value's place as a message gives it, and `path` is its field as `kinds` names it.
    """

    kind: str
    document: Mapping[str, object]

    def record(self, fields: Mapping[str, object], where: str, path: str, depth: int) -> dict[str, object]:
        """Copy an object whose keys are field names."""
        record = {}
        spellings: dict[str, str] = {}
        for key, value in fields.items():
            place = self._place(where, key)
            if spellings.setdefault(fold(key), key) != key:
                self.refuse(place, f"is also given as {spellings[fold(key)]}. Keep one")
            field_path = f"{path}.{fold(key)}"
            shape = field_at(self.kind, field_path).shape
            name = "".join(word[:1].upper() + word[1:] for word in key.split("_"))
            record[name] = self._copy(_shaped(value, shape), shape, place, field_path, depth + 1)
        return record

    def check_proxy_config(self, value: object, where: str) -> None:
        """Refuse anything inside the Config of proxy-defaults that Consul would accept and then mishandle."""
        if value is None or value == []:
            self.refuse(where, "is null or an empty list, which can crash a Consul server. Leave it out")
        if isinstance(value, dict):
            for key, item in value.items():
                self.check_proxy_config(item, f"{where}.{key}")
        elif where == "Config":
            self.refuse(where, "must be an object, and given once")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, dict):
                    self.refuse(where, "is a list of objects, which Consul mangles. Give it as a string of JSON")
                self.check_proxy_config(item, f"{where}[{index}]")
        elif isinstance(value, int) and abs(value) > 2**53:  # Consul keeps these numbers as 64-bit floats.
            self.refuse(where, "is too large for Consul to store exactly. Give it as a string")

    def refuse(self, where: str, problem: str) -> NoReturn:
        place = ascii(where[:200])[1:-1]
        raise SettingsError(f"{at_field(self.document, where)}In the config entry, {place} {problem}.")

    def _copy(self, value: object, shape: Shape, where: str, path: str, depth: int) -> object:
        if depth > MAX_DEPTH:
            self.refuse(where, f"is nested more than {MAX_DEPTH} deep")
        if isinstance(value, list | tuple):
            return [self._copy(item, shape, f"{where}[{index}]", path, depth + 1) for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            if shape in (Shape.PLAIN, Shape.LIST):
                return self.record(value, where, path, depth)
            inner = Shape.PLAIN if shape is Shape.NAMED else Shape.OPAQUE
            return {
                key: self._copy(item, inner, self._place(where, key), path, depth + 1) for key, item in value.items()
            }
        if not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
            self.refuse(where, "is not a JSON value")
        if isinstance(value, str) and _SURROGATE.search(value):
            self.refuse(where, "is not valid Unicode")
        return value

    def _place(self, where: str, key: object) -> str:
        if not isinstance(key, str) or _SURROGATE.search(key):
            self.refuse(where or "its top", f"has the key {key!a}, which is not a valid string")
        return f"{where}.{key}".removeprefix(".")


def _shaped(value: object, shape: Shape) -> object:
    """Return the value in its field's shape. In HCL, one block can be a list, and several can make up one object."""
    if shape is Shape.LIST and isinstance(value, Mapping):
        return [value]
    if shape in (Shape.NAMED, Shape.TEXTS) and isinstance(value, list) and all(isinstance(x, Mapping) for x in value):
        return {key: item for part in value for key, item in part.items()}
    return value
