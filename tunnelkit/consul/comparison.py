"""Whether a stored config entry is what a document asks for. No I/O.

Both are brought to one normal form, by the table of kinds: without what is empty, at its default or the server's own,
and with each value in one spelling. Full equality of those forms is what notices a field that was removed.
"""

import contextlib
import hashlib
import json
import math
import re
import struct
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import TypeGuard

from tunnelkit.consul.kinds import Field, Form, Inherited, Shape, field_at, fold

DEFAULT_PLACE = "default"
"""The namespace and the partition of anything that names none."""

_MAX_PERCENTAGE = 100
_PERCENTAGE_STEPS = 100
"""The server rounds a splitter's weight to hundredths."""

_DIGEST_SHOWN = 16
"""Hexadecimal digits of a secret's SHA-256 that stand for it, so that a diff can show that it changed."""

_NANOSECONDS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION = re.compile(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(ns|us|µs|ms|s|m|h)")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class Comparison:
    """Holds a live entry (None if there is none) and a wanted one, each as text that is equal if they mean the same.

    `scope` gives the namespace and partition that both are in, under those words, where they are known.
    """

    live: str | None
    wanted: str
    pruned: bool
    """Whether the wanted entry has a field that does not count, and so could be misspelt without showing."""

    def __init__(
        self, kind: str, live: Mapping[str, object] | None, wanted: Mapping[str, object], scope: Mapping[str, str]
    ) -> None:
        self._kind = kind
        # A token can put an entry in a namespace that nothing else names, so the live entry knows best.
        self._scope: dict[str, object] = {**scope, **{fold(key): value for key, value in (live or {}).items()}}
        # Each folded path keeps the first spelling that is seen. The live entry goes first, so that is the server's.
        self._spellings: dict[str, str] = {}
        self._live = self._record(live or {}, {}, "")
        # This is set only now, because what was dropped from the live entry does not matter.
        self.pruned = False
        self._wanted = self._record(wanted, live or {}, "")
        self.live = None if live is None else _text(self._live)
        self.wanted = _text(self._wanted)

    @property
    def same(self) -> bool:
        return self.live == self.wanted

    def differing_fields(self) -> list[str]:
        return list(_differences(self._live, self._wanted, ""))

    def _record(self, fields: Mapping[str, object], stored: Mapping[str, object], path: str) -> dict[str, object]:
        """A record's normal form. `stored` is the live record in its place, which shows what type each field has."""
        stored = {fold(key): value for key, value in stored.items()}
        record = {}
        for key, value in fields.items():
            field_path = f"{path}.{fold(key)}"
            field = field_at(self._kind, field_path)
            if field.ignored:
                self.pruned = True
                continue
            normal = _in_form(self._value(value, stored.get(fold(key)), field.shape, field_path), field.form)
            is_set = normal is not None if field.pointer else bool(normal)
            if is_set and normal != self._default(field, key, fields):
                spelling = self._spellings.setdefault(field_path, key)
                record[spelling] = _masked(normal) if field.secret else normal
            else:
                self.pruned = True
        return record

    def _value(self, value: object, stored: object, shape: Shape, path: str) -> object:
        if shape is Shape.OPAQUE:
            return _opaque(value)
        value = _converted(value, stored)
        if isinstance(value, list):
            others = stored if isinstance(stored, list) else []
            others = others + [None] * (len(value) - len(others))
            return [self._value(item, other, shape, path) for item, other in zip(value, others, strict=False)]
        if not isinstance(value, dict):
            return _whole(value)
        stored = stored if isinstance(stored, dict) else {}
        if shape is Shape.TEXTS:
            return {key: _converted(item, "") for key, item in value.items()}
        if shape is Shape.NAMED:
            return {key: self._value(item, stored.get(key), Shape.PLAIN, path) for key, item in value.items()}
        return self._record(value, stored, path)

    def _default(self, field: Field, key: str, record: Mapping[str, object]) -> object:
        if not isinstance(field.default, Inherited):
            return field.default
        inherited = self._scope.get(fold(key)) or DEFAULT_PLACE
        is_remote = any(fold(name) in ("peer", "samenessgroup") and value for name, value in record.items())
        if inherited == "*" or (field.default is Inherited.IF_LOCAL and is_remote):
            return DEFAULT_PLACE
        return inherited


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
    """The value in the type of the stored one, where Consul's lenient decoder would convert it."""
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
    """Nothing in here is pruned. Newer servers store a list of one item as that item, and all read the two alike."""
    if isinstance(value, dict):
        return {key: _opaque(item) for key, item in value.items()}
    if isinstance(value, list):
        items = [_opaque(item) for item in value]
        return items[0] if len(items) == 1 else items
    return _whole(value)


def _in_form(value: object, form: Form | None) -> object:
    """A field's value with the changes that the server makes to it."""
    if isinstance(value, list):
        if form is Form.SORTED:
            return sorted(value, key=_text)
        return [_in_form(item, form) for item in value]
    if form is Form.DURATION:
        return _duration(value)
    if form is Form.LOWER_CASE and isinstance(value, str):
        return value.lower()
    if form is Form.UPPER_CASE and isinstance(value, str):
        return value.upper()
    if form is Form.PERCENTAGE and _is_number(value) and 0 <= value <= _MAX_PERCENTAGE:
        steps = _single(_single(value) * _PERCENTAGE_STEPS)
        # The server rounds a half up, whereas `round` would round it to even.
        return _whole(math.floor(steps + 0.5) / _PERCENTAGE_STEPS)
    return value


def _duration(value: object) -> object:
    """A duration, in Go's notation or in nanoseconds, as text in seconds. Zero is 0; anything else is left as it is."""
    text = str(value)
    sign = -1 if text.startswith("-") else 1
    digits = text.removeprefix("-")
    if re.fullmatch("[0-9]{1,20}", digits):
        digits += "ns"
    if not isinstance(value, str | int) or _DURATION.sub("", digits):
        return value
    nanoseconds = sign * int(sum(Decimal(number) * _NANOSECONDS[unit] for number, unit in _DURATION.findall(digits)))
    if not nanoseconds:
        return 0
    return f"{(Decimal(nanoseconds) / _NANOSECONDS['s']).normalize():f}s"


def _masked(secret: object) -> str:
    return f"(a secret, SHA-256 {hashlib.sha256(json.dumps(secret).encode()).hexdigest()[:_DIGEST_SHOWN]})"


def _whole(value: object) -> object:
    """The value, with 1.0 as 1."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_number(value: object) -> TypeGuard[float]:
    """Whether JSON would call it a number. `isinstance` would count True and False too."""
    return type(value) in (int, float)


def _single(number: float) -> float:
    """The number rounded to 32 bits, in which the server works out weights."""
    return float(struct.unpack("f", struct.pack("f", number))[0])
