"""The keys, values and entries of Consul's KV store. A key that Consul would take for another key is refused."""

import base64
from dataclasses import dataclass, field
from urllib.parse import quote

from tunnelkit.errors import SettingsError
from tunnelkit.http.rest import UncheckedJSON

MAX_KEY = 8192
"""The longest key, in characters. A key travels in a URL, and a longer one is more likely a misplaced value."""


@dataclass(frozen=True)
class Entry:
    """A key with its value, as it was when it was read."""

    key: str
    value: bytes = field(repr=False)
    flags: int
    """A number that the writer stored beside the value."""
    create_index: int
    modify_index: int
    """The index of the last change, which is what `cas` is compared with."""
    session: str | None
    """The ID of the Consul session that holds the key's lock, if any does."""


def entry_from_json(item: UncheckedJSON) -> Entry:
    """Return the entry that one item of a KV reply describes."""
    return Entry(
        key=item["Key"],
        value=base64.b64decode(item["Value"] or ""),
        flags=item["Flags"],
        create_index=item["CreateIndex"],
        modify_index=item["ModifyIndex"],
        session=item.get("Session"),
    )


def checked(key: str, what: str = "key") -> str:
    """Return the key if a URL can name it and no other. Otherwise raise SettingsError, calling it `what`."""
    if not isinstance(key, str):
        raise SettingsError(f"A Consul {what} is a string, not {type(key).__name__}.")
    if not 0 < len(key) <= MAX_KEY:
        problem = f"it is longer than {MAX_KEY} characters" if key else "it is empty"
    elif not key.isprintable():
        # A transaction would store such a key, but no URL could read it back.
        problem = "it holds a character that is not printable UTF-8, which Consul cannot look up. Remove it"
    elif {"", ".", ".."} & set(key.removesuffix("/").split("/")):
        problem = f"Consul would take it for another {what}. Remove any leading '/', '//', '.' or '..'"
    else:
        return key
    raise SettingsError(f"Bad Consul {what} {key[:200]!r}: {problem}.")


def kv_path(key: str) -> str:
    """Return the URL path of a key or a prefix that has been checked."""
    return f"/v1/kv/{quote(key)}"


def folder(prefix: str) -> str:
    """Return the prefix, checked and with its slash, so that `a` never matches `ab/`. The root is the empty string."""
    return "" if prefix in ("", "/") else checked(prefix, "prefix").removesuffix("/") + "/"


def as_bytes(key: str, value: bytes | str) -> bytes:
    """Return the value to store, with text as UTF-8. Raises SettingsError, naming `key`, for anything else."""
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise SettingsError(f"The value of {key!r} must be bytes or text, not {type(value).__name__}.")
    try:
        return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else bytes(value)
    except UnicodeError:
        raise SettingsError(f"The value of {key!r} is not valid text. Give it as bytes.") from None
