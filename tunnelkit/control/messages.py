"""Values as they travel between processes: JSON, with a tag for bytes, errors and records.

Either side may be of an older release, so keys are only ever added, and a new field of a record needs a default.
"""

import base64
import dataclasses
import json
from typing import Any

from tunnelkit import errors
from tunnelkit.errors import TunnelError
from tunnelkit.model.events import Event, Prompt
from tunnelkit.model.status import ForwardStatus, LinkStatus, RemoteResult, Status

Message = dict[str, Any]
"""One JSON object. Nothing is known of it until the receiver has looked."""

_RECORDS = {kind.__name__: kind for kind in (Event, Prompt, Status, ForwardStatus, RemoteResult)}


def encode(message: Message) -> bytes:
    """Raises SettingsError for a value that cannot travel."""
    return json.dumps(message, default=_tagged).encode()


def decode(data: bytes) -> Message:
    """Raises ValueError, KeyError, TypeError or RecursionError for what is no message."""
    message: Message = json.loads(data, object_hook=_untagged)
    return message


def _tagged(value: object) -> Message:
    if isinstance(value, bytes | bytearray | memoryview):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, errors.AddressInUse):
        return {"$error": "ListenError", "message": str(value), "reason": None, "address": value.address}
    if isinstance(value, TunnelError):
        public = next(kind for kind in type(value).__mro__ if kind.__module__ == errors.__name__)
        return {"$error": public.__name__, "message": str(value), "reason": getattr(value, "reason", None)}
    if isinstance(value, LinkStatus):  # It has no tag, as the first release hangs up on one that it does not know.
        return vars(value)
    if type(value) not in _RECORDS.values():
        raise errors.SettingsError(f"A {type(value).__name__} was given where text was expected.")
    return {"$type": type(value).__name__, **vars(value)}


def _untagged(data: Message) -> object:
    if "$bytes" in data:
        return base64.b64decode(data["$bytes"])
    if data.get("$error") == "TargetError":
        return errors.TargetError(data["message"], data["reason"])
    if data.get("$error") == "ListenError" and "address" in data:
        return errors.AddressInUse(data["message"], data["address"])
    if "$error" in data:
        kind = getattr(errors, data["$error"], None)
        is_known = isinstance(kind, type) and issubclass(kind, TunnelError)
        return kind(data["message"]) if is_known and kind else TunnelError(data["message"])
    if "$type" in data:
        if "links" in data:
            data["links"] = [_record(LinkStatus, link) for link in data["links"]]
        return _record(_RECORDS[data["$type"]], data)
    return data


def _record(kind: type, data: Message) -> object:
    return kind(**{field.name: data[field.name] for field in dataclasses.fields(kind) if field.name in data})
