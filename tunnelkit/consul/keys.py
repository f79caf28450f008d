"""Keys, values and entries. A key that Consul would take for another key is refused."""

import base64
from dataclasses import dataclass, field
from urllib.parse import quote

from tunnelkit.errors import SettingsError
from tunnelkit.http.service import UncheckedJSON

MAX_KEY = 8192
"""Characters. A key travels in a URL, and one this long is more likely a value in the wrong place."""

_SHOWN_KEY = 200
"""Characters of a bad key that a message quotes, which is enough to recognise it."""


@dataclass(frozen=True)
class Entry:
    """A key with its value, as it was when it was read."""

    key: str
    value: bytes = field(repr=False)
    flags: int
    create_index: int
    modify_index: int
    """What `cas` is compared with."""
    session: str | None
    """The session that holds the key's lock."""


def entry_from_json(item: UncheckedJSON) -> Entry:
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
    if not key:
        problem = "it is empty"
    elif len(key) > MAX_KEY:
        problem = f"it is longer than {MAX_KEY} characters"
    elif not key.isprintable():
        # A transaction would store such a key, but no URL could read it back.
        problem = "it holds a character that is not printable UTF-8, which Consul cannot look up. Remove it"
    elif {"", ".", ".."} & set(key.removesuffix("/").split("/")):
        problem = f"Consul would take it for another {what}. Remove any leading '/', '//', '.' or '..'"
    else:
        return key
    raise SettingsError(f"Bad Consul {what} {key[:_SHOWN_KEY]!r}: {problem}.")


def in_url(key: str, what: str = "key") -> str:
    """The key, checked and then quoted for a URL's path."""
    return quote(checked(key, what))


def folder(prefix: str) -> str:
    """The prefix with its slash, so that `a` never matches `ab/`. The root is the empty string."""
    if prefix in ("", "/"):
        return ""
    return checked(prefix, "prefix").removesuffix("/") + "/"


def as_bytes(key: str, value: bytes | str) -> bytes:
    """The value to store, with text as UTF-8. Raises SettingsError, naming `key`, for anything else."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str):
        raise SettingsError(f"The value of {key!r} must be bytes or text, not {type(value).__name__}.")
    try:
        return value.encode("utf-8", "surrogateescape")
    except UnicodeError:
        raise SettingsError(f"The value of {key!r} is not valid text. Give it as bytes.") from None
