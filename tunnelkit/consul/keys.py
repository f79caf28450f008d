"""Keys, values and entries. A key that Consul would take for another key is refused."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import quote

from tunnelkit.errors import SettingsError

MAX_KEY = 8192


@dataclass(frozen=True)
class Entry:
    key: str
    value: bytes = field(repr=False)
    flags: int
    create_index: int
    modify_index: int
    """What `cas` is compared with."""
    session: str | None
    """The session that holds the key's lock."""

    @classmethod
    def _from_json(cls, item: Mapping[str, Any]) -> Self:
        value = base64.b64decode(item["Value"] or "")
        return cls(item["Key"], value, item["Flags"], item["CreateIndex"], item["ModifyIndex"], item.get("Session"))


def checked(key: str, what: str = "key") -> str:
    if not isinstance(key, str):
        raise SettingsError(f"A Consul {what} is a string, not {type(key).__name__}.")
    if not key:
        problem = "it is empty"
    elif len(key) > MAX_KEY:
        problem = f"it is longer than {MAX_KEY} characters"
    elif not key.isprintable():  # a transaction would store it, but no URL may hold it
        problem = "it holds a character that is not printable UTF-8, which Consul cannot look up. Remove it"
    elif {"", ".", ".."} & set(key.removesuffix("/").split("/")):
        problem = f"Consul would take it for another {what}. Remove any leading '/', '//', '.' or '..'"
    else:
        return key
    raise SettingsError(f"Bad Consul {what} {key[:200]!r}: {problem}.")


def in_url(key: str, what: str = "key") -> str:
    return quote(checked(key, what))


def folder(prefix: str) -> str:
    """The prefix with its slash, so that `a` never matches `ab/`. The root is the empty string."""
    return "" if prefix in ("", "/") else checked(prefix, "prefix").removesuffix("/") + "/"


def as_bytes(key: str, value: bytes | str) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str):
        raise SettingsError(f"The value of {key!r} must be bytes or text, not {type(value).__name__}.")
    try:
        return value.encode("utf-8", "surrogateescape")
    except UnicodeError:
        raise SettingsError(f"The value of {key!r} is not valid text. Give it as bytes.") from None
