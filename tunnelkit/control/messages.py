"""Encoding the messages between tunnelkit processes. Each is four bytes of length, and then that much JSON.

An error travels as an object with an "$error" key, and each dataclass in `_RECORDS` as one with a "$type" key, so that
the receiver can rebuild them. A status may come from a tunnel of another release, so unknown fields are dropped, and a
new field of Status, ForwardStatus or LinkStatus needs a default.
"""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from tunnelkit import errors
from tunnelkit.errors import TunnelError
from tunnelkit.model.events import Event, Prompt
from tunnelkit.model.status import ForwardStatus, LinkStatus, Status

VERSION = 2
MAX_MESSAGE = 128 * 1024 * 1024
"""The most bytes in one message. It is large because a plan may hold the whole text of a known_hosts file."""
MALFORMED = (ValueError, LookupError, TypeError, RecursionError)
"""What unpacking or reading a message raises if the other side does not speak our protocol."""

Message = dict[str, Any]
"""One JSON object. Nothing is known of its content until the receiver has checked it."""

_LENGTH_BYTES = 4
_RECORDS = {kind.__name__: kind for kind in (Event, Prompt, Status, ForwardStatus)}


def pack(message: Message) -> bytes:
    """Return a message as it is sent, with our version and its length.

    Raises TunnelError if it is too large, or holds a value of a type that cannot be encoded.
    """
    data = json.dumps({"v": VERSION, **message}, default=_tagged).encode()
    if len(data) > MAX_MESSAGE:
        raise TunnelError(f"More than {MAX_MESSAGE} bytes cannot pass between processes in one message.")
    return len(data).to_bytes(_LENGTH_BYTES) + data


def unpack(received: bytearray) -> Iterator[Message]:
    """Remove each whole message from the front of `received`, and yield it. Raises one of MALFORMED."""
    while len(received) >= _LENGTH_BYTES:
        size = int.from_bytes(received[:_LENGTH_BYTES])
        if size > MAX_MESSAGE:
            raise ValueError("the message is too large")
        if len(received) < (end := _LENGTH_BYTES + size):
            return
        message = json.loads(received[_LENGTH_BYTES:end], object_hook=_untagged)
        del received[:end]
        yield message


def result_of(reply: Message) -> Any:
    """Return the result in the answer to a call, or raise the error that is there in its place."""
    if "error" in reply:
        raise reply["error"]
    return reply["result"]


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
