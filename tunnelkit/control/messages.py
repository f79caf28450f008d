"""Encoding the messages between tunnelkit processes as JSON.

An error travels as an object with an "$error" key, and each dataclass in `_RECORDS` as one with a "$type" key, so that
the receiver can rebuild them. A status may come from a tunnel of another release, so unknown fields are dropped, and a
new field of Status, ForwardStatus or LinkStatus needs a default.
"""

import dataclasses
import json
from typing import Any

from tunnelkit import errors
from tunnelkit.errors import TunnelError
from tunnelkit.model.events import Event, Prompt
from tunnelkit.model.status import ForwardStatus, LinkStatus, Status

Message = dict[str, Any]
"""One JSON object. Nothing is known of its content until the receiver has checked it."""

_RECORDS = {kind.__name__: kind for kind in (Event, Prompt, Status, ForwardStatus)}


def encode(message: Message) -> bytes:
    """Return a message as JSON. Raises SettingsError if it holds a value of a type that cannot be encoded."""
    return json.dumps(message, default=_tagged).encode()


def decode(data: bytes | bytearray) -> Message:
    """Return the message in `data`. Raises ValueError, KeyError, TypeError or RecursionError if it holds none."""
    message: Message = json.loads(data, object_hook=_untagged)
    return message


def _tagged(value: object) -> Message:
    # Send the error as its nearest base class in errors.py, the only module in which the receiver looks it up.
    if isinstance(value, TunnelError):
        public = next(kind for kind in type(value).__mro__ if kind.__module__ == errors.__name__)
        details = {name: detail for name, detail in vars(value).items() if isinstance(detail, str | int)}
        return {"$error": public.__name__, "message": str(value), **details}
    # A link has no "$type" key, because every release must be able to read the status message as it is.
    if isinstance(value, LinkStatus):
        return vars(value)
    if type(value) not in _RECORDS.values():
        raise errors.SettingsError(f"A {type(value).__name__} was given where text was expected.")
    return {"$type": type(value).__name__, **vars(value)}


def _untagged(data: Message) -> object:
    if "$error" in data:
        kind = getattr(errors, data.pop("$error"), None)
        error = (kind if isinstance(kind, type) and issubclass(kind, TunnelError) else TunnelError)(data.pop("message"))
        vars(error).update(data)
        return error
    if "$type" in data:
        if "links" in data:
            data["links"] = [_record(LinkStatus, link) for link in data["links"]]
        return _record(_RECORDS[data["$type"]], data)
    return data


def _record(kind: type, data: Message) -> object:
    return kind(**{field.name: data[field.name] for field in dataclasses.fields(kind) if field.name in data})
