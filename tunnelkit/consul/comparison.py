"""Deciding whether a stored config entry is what a document asks for. This module does no I/O.

Both are brought to one normal form, by the table in `kinds`: without what is empty, at its default or the server's own,
and with each value in one spelling. Full equality of those forms is what notices a field that was removed.
"""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from ctypes import c_float
from decimal import Decimal
from typing import TypeGuard

from tunnelkit.consul.kinds import Field, Form, Inherited, Shape, field_at, fold

DEFAULT_PLACE = "default"
"""The namespace and the partition of anything that names none."""

_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(ns|us|µs|ms|s|m|h)")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class Comparison:
    """A live entry (None if there is none) and a wanted one, compared in their normal forms.

    `scope` maps "namespace" and "partition" to the places that both are in, where those are known.
    """

    def __init__(
        self, kind: str, live: Mapping[str, object] | None, wanted: Mapping[str, object], scope: Mapping[str, str]
    ) -> None:
        self._kind = kind
        # The live entry's own namespace and partition win, as a token can imply ones that `scope` does not name.
        self._scope: dict[str, object] = {**scope, **{fold(key): value for key, value in (live or {}).items()}}
        # Each folded path keeps the first spelling that is seen. The live entry goes first, so that is the server's.
        self._spellings: dict[str, str] = {}
        self._live = self._record(live or {}, {}, "")
        # `_record` sets `pruned`, so it is reset here: what was dropped from the live entry does not matter.
        self.pruned = False
        """Whether a field of the wanted entry was dropped as empty or default. If it is misspelt, no diff shows that.
        """
        self._wanted = self._record(wanted, live or {}, "")
        self.live = None if live is None else _text(self._live)
        """The live entry's normal form as JSON text, for a diff."""
        self.wanted = _text(self._wanted)
        """The wanted entry's normal form as JSON text."""
        self.same = self.live == self.wanted
        """Whether writing the wanted entry would change nothing."""

    def differing_fields(self) -> list[str]:
        """Return the paths of the fields that differ, such as `Routes[0].Match`."""
        return list(_differences(self._live, self._wanted, ""))

    def _record(self, fields: Mapping[str, object], stored: Mapping[str, object], path: str) -> dict[str, object]:
        """Return a record's normal form. `stored` is the live record in its place, which shows each field's type."""
        stored = {fold(key): value for key, value in stored.items()}
        record = {}
        for key, value in fields.items():
            field_path = f"{path}.{fold(key)}"
            field = field_at(self._kind, field_path)
            normal = _in_form(self._value(value, stored.get(fold(key)), field.shape, field_path), field.form)
            is_set = normal is not None if field.pointer else bool(normal)
            if is_set and not field.ignored and normal != self._default(field, key, fields):
                record[self._spellings.setdefault(field_path, key)] = _masked(normal) if field.secret else normal
            else:
                self.pruned = True
        return record

    def _value(self, value: object, stored: object, shape: Shape, path: str) -> object:
        if shape is Shape.OPAQUE:
            return _opaque(value)
        value = _converted(value, stored)
        if isinstance(value, list):
            others = dict(enumerate(stored)) if isinstance(stored, list) else {}
            return [self._value(item, others.get(index), shape, path) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return _whole(value)
        stored = stored if isinstance(stored, dict) else {}
        if shape is Shape.TEXTS:
            return {key: _converted(item, "") for key, item in value.items()}
        if shape is Shape.NAMED:
            return {key: self._value(item, stored.get(key), Shape.PLAIN, path) for key, item in value.items()}
        return self._record(value, stored, path)

    def _default(self, field: Field, key: str, record: Mapping[str, object]) -> object:
        """Return the value that the server gives this field of `record` if it is left out."""
        if not isinstance(field.default, Inherited):
            return field.default
        inherited = self._scope.get(fold(key)) or DEFAULT_PLACE
        is_remote = any(fold(name) in ("peer", "samenessgroup") and value for name, value in record.items())
        return DEFAULT_PLACE if inherited == "*" or (field.default is Inherited.IF_LOCAL and is_remote) else inherited


def _text(value: object) -> str:
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False) + "\n"


def _differences(live: object, wanted: object, where: str) -> Iterator[str]:
    if isinstance(live, dict) and isinstance(wanted, dict):
        for key in sorted(live.keys() | wanted.keys()):
            yield from _differences(live.get(key), wanted.get(key), f"{where}.{key}")
    elif isinstance(live, list) and isinstance(wanted, list) and len(live) == len(wanted):
        for index, pair in enumerate(zip(live, wanted, strict=True)):
            yield from _differences(*pair, f"{where}[{index}]")
    elif _text(live) != _text(wanted):
        yield where.removeprefix(".")


def _converted(value: object, stored: object) -> object:
    """Return the value in the type of the stored one, where Consul's lenient decoder would convert it."""
    if stored is None or value is None:
        return value
    if isinstance(stored, list):
        return value if isinstance(value, list) else [value]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(stored, bool):
        return _BOOLEANS.get(str(value).lower(), value)
    if isinstance(stored, str) and isinstance(value, int | float):
        # A boolean becomes 1 or 0.
        return str(_whole(float(value)) if isinstance(value, bool | float) else value)
    if _is_number(stored) and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _opaque(value: object) -> object:
    """Return the normal form of a value that Consul stores without reading it, and in which every field counts.

    A list of one item becomes that item, because newer servers store it so, and all servers read the two alike.
    """
    if isinstance(value, dict):
        return {key: _opaque(item) for key, item in value.items()}
    if isinstance(value, list):
        return _opaque(value[0]) if len(value) == 1 else [_opaque(item) for item in value]
    return _whole(value)


def _in_form(value: object, form: Form | None) -> object:
    """Return a field's value with the changes that the server makes to it."""
    if isinstance(value, list):
        return sorted(value, key=_text) if form is Form.SORTED else [_in_form(item, form) for item in value]
    if form is Form.DURATION:
        return _duration(value)
    if form in (Form.LOWER_CASE, Form.UPPER_CASE) and isinstance(value, str):
        return value.lower() if form is Form.LOWER_CASE else value.upper()
    if form is Form.PERCENTAGE and _is_number(value) and 0 <= value <= 100:
        # The server keeps hundredths, which it works out in 32-bit floats. It rounds a half up, unlike `round`.
        hundredths = c_float(c_float(value).value * 100).value
        return _whole(math.floor(hundredths + 0.5) / 100)
    return value


def _duration(value: object) -> object:
    """Return a duration, in Go's notation or in nanoseconds, as text in seconds, or as 0. Other values are kept."""
    sign = -1 if str(value).startswith("-") else 1
    digits = str(value).removeprefix("-")
    if re.fullmatch("[0-9]{1,20}", digits):
        digits += "ns"
    if not isinstance(value, str | int) or _DURATION.sub("", digits):
        return value
    nanoseconds = sign * int(sum(Decimal(number) * _NANOSECONDS[unit] for number, unit in _DURATION.findall(digits)))
    return f"{(Decimal(nanoseconds) / _NANOSECONDS['s']).normalize():f}s" if nanoseconds else 0


def _masked(secret: object) -> str:
    """Return the start of a secret's hash, which stands for it so that a diff can show that it changed."""
    return f"(a secret, SHA-256 {hashlib.sha256(json.dumps(secret).encode()).hexdigest()[:16]})"


def _whole(value: object) -> object:
    """Return the value, with a float such as 1.0 as the integer that JSON would take it for."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_number(value: object) -> TypeGuard[float]:
    """Whether JSON would call it a number. `isinstance` would count True and False too."""
    return type(value) in (int, float)
