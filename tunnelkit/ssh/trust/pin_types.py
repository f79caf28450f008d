"""A cache of the type of key that each pinned fingerprint belongs to.

A fingerprint does not tell its key's type, so a host is asked for one type after another, each on its own connection.
sshd bans an address that does this often. What is learnt is therefore kept, in this process and in the user's cache.
The cache only orders the tries: nothing is trusted because of it, and it may be lost at any time.
"""

import contextlib
import json
import os
from collections.abc import Iterable

from tunnelkit.model.account import home
from tunnelkit.runtime import files

FORMAT_VERSION = 1
"""The version of the cache file's format."""
MAX_PINS = 256
"""The most fingerprints in the file. The oldest are dropped first."""
_MAX_FILE = 64 * 1024

_learnt: dict[str, str] = {}


def recall(pins: Iterable[str]) -> set[str]:
    """Return the types that are known for any of these fingerprints. Blocks."""
    known = (_stored() or {}) | _learnt
    return {known[pin] for pin in pins if pin in known}


def remember(pin: str, key_type: str) -> None:
    """Note the type of a pinned key. Blocks. If the cache cannot be written, only this process knows it."""
    _learnt[pin] = key_type
    path = _path()
    stored = _stored()
    if path is not None and stored is not None and stored.get(pin) != key_type:
        types = dict([*stored.items(), (pin, key_type)][-MAX_PINS:])
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            files.replace_file(path, json.dumps({"version": FORMAT_VERSION, "types": types}))


def _stored() -> dict[str, str] | None:
    """Return the cache's types by fingerprint, or None if a later release wrote it, so that it must be left alone."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(files.read(_path() or os.devnull, _MAX_FILE)):
            case {"version": int(version)} if version > FORMAT_VERSION:
                return None
            case {"types": dict(types)}:
                return {pin: key_type for pin, key_type in types.items() if isinstance(key_type, str)}
    return {}


def _path() -> str | None:
    folder = home()
    cache = os.environ.get("XDG_CACHE_HOME") or (folder and os.path.join(folder, ".cache"))
    return os.path.join(cache, "tunnelkit", "pin-types.json") if cache else None
