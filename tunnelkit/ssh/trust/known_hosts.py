"""Reading and appending known_hosts lines as OpenSSH does. `judge` decides what they mean for a hop."""

import base64
import binascii
import codecs
import contextlib
import errno
import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from hashlib import sha1
from pathlib import Path

import asyncssh
import webencodings

from tunnelkit.config.values import fingerprint
from tunnelkit.model.patterns import matches
from tunnelkit.runtime import files

if sys.platform != "win32":
    import fcntl

MAX_FILE = 128 * 1024 * 1024
"""The largest known_hosts file, in bytes. It fits several hundred thousand hosts."""

MAX_LINE = 64 * 1024
"""The longest line whose patterns are matched, in bytes."""

_CERTIFICATE = b"-cert-v01@"
_BASE64 = re.compile(rb"AAAA[A-Za-z0-9+/]{40,}={0,2}")
_USUAL_HASHED = re.compile(rb"\|1\|([A-Za-z0-9+/]{27}=)\|([A-Za-z0-9+/]{27}=) [!-~]+ " + _BASE64.pattern)
_INNER = bytes(byte ^ 0x36 for byte in range(256))
_OUTER = bytes(byte ^ 0x5C for byte in range(256))
_HASH_SIZE = 20
_LINES_PER_TURN = 256
"""How many lines a search reads before it lets other threads run. They take about a millisecond."""


class Marker(Enum):
    """What a line says of its key. With none, the key is the host's own."""

    NONE = b""
    AUTHORITY = b"@cert-authority"
    REVOKED = b"@revoked"


@dataclass(frozen=True)
class KnownKey:
    """A key that is on record for a host. It is line `line` of `source`, or 0 for a key that is only in memory."""

    name: str
    marker: Marker
    key: asyncssh.SSHKey
    source: str
    line: int = 0

    @property
    def where(self) -> str:
        """The record's place, as messages show it."""
        return f"{self.source}:{self.line}" if self.line else self.source


def read(path: str) -> bytes:
    """Return a file's content, which is empty if the file is missing. Blocks, and raises OSError."""
    try:
        data = files.read(path, MAX_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    if len(data) > MAX_FILE:
        raise OSError(errno.EFBIG, f"it is larger than {MAX_FILE >> 20} MiB")
    return data


def lines(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each line that is neither blank nor a comment, after its number."""
    data = webencodings.decode(data, "utf-8")[0].encode()
    for number, raw in enumerate((raw for piece in io.BytesIO(data) for raw in piece.splitlines()), 1):
        line = raw.removeprefix(codecs.BOM_UTF8).strip()  # Concatenated files can have a byte order mark anywhere.
        if line and not line.startswith(b"#"):
            yield number, line


def find(data: bytes, source: str, names: Sequence[str], skipped: Callable[[int, str], None]) -> list[KnownKey]:
    """Return the records for any of `names`. `skipped` is called with the number and the fault of each bad line."""
    records: list[KnownKey] = []
    encoded = [name.encode() for name in names]
    for number, line in lines(data):
        if not number % _LINES_PER_TURN:
            time.sleep(0)  # This hands the GIL to the event loop, which would otherwise wait 5 ms for it each time.
        if usual := _USUAL_HASHED.fullmatch(line):  # This is only a short cut past the bulk of a large file.
            salt, digest = map(binascii.a2b_base64, usual.groups())
            if digest not in _hashes(salt, encoded):
                continue
        try:
            marker, hosts, key_text = _split(line)
            found = _matching(hosts, names)
            if found:
                if marker is not Marker.REVOKED and _CERTIFICATE in key_text:
                    raise ValueError("it holds a certificate, where a key belongs")
                key = public_key(key_text)
                records += (KnownKey(name, marker, key, source, number) for name in found)
        except ValueError as problem:
            skipped(number, str(problem))
    return records


def key_line(text: bytes) -> bytes:
    """Return the `TYPE BASE64` that starts `text`, so that asyncssh tries no other format. Raises ValueError."""
    found = re.match(rb"\s*([a-z][\w@.-]*)\s+([A-Za-z0-9+/]+=*)(?!\S)", text)
    if not found:
        raise ValueError("it is not TYPE KEY")
    return found[1] + b" " + found[2]


def public_key(text: bytes) -> asyncssh.SSHKey:
    """Return the key in `TYPE BASE64 [comment]`, or the one that a certificate there is for. Raises ValueError."""
    text = key_line(text)
    try:
        if _CERTIFICATE in text:
            return asyncssh.import_certificate(text).key
        return asyncssh.import_public_key(text)
    except Exception:  # What a damaged key raises depends on its type.
        raise ValueError("the key is damaged, or of an unknown type") from None


def wire_type(blob: bytes) -> bytes:
    """Return the type of a key or certificate in wire format."""
    return blob[4 : 4 + int.from_bytes(blob[:4])]


def public_line(blob: bytes) -> bytes:
    """Return a key or certificate in wire format as `TYPE BASE64`, which is how a .pub file has it."""
    return wire_type(blob) + b" " + base64.b64encode(blob)


def key_fingerprint(blob: bytes) -> str:
    """Return the fingerprint of a key in wire format. As in `ssh-add -l`, a certificate has that of its key."""
    if _CERTIFICATE in wire_type(blob):
        with contextlib.suppress(ValueError):
            blob = public_key(public_line(blob)).public_data
    return fingerprint(blob)


def append(path: str, name: str, key: asyncssh.SSHKey, hashed: bool) -> list[KnownKey]:
    """Add a host's key to a file, and return no records. Blocks, and raises OSError.

    If another process has recorded the host meanwhile, nothing is added, and its records are returned.
    """
    os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
    if Path(path).is_fifo():
        raise OSError(0, "it is a pipe")
    with open(path, "a+b", buffering=0, opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX)
        data = read(path)
        if webencodings.decode(data, "utf-8")[1] != webencodings.UTF8:
            raise OSError(0, "it is UTF-16; save it as UTF-8")
        present = [record for record in find(data, path, [name], lambda *_: None) if record.marker is Marker.NONE]
        if not present:
            hosts = name.encode()
            if hashed:
                salt = os.urandom(_HASH_SIZE)
                hosts = b"|1|%s|%s" % (base64.b64encode(salt), base64.b64encode(_hashes(salt, [hosts])[0]))
            line = b"%s %s %s\n" % (hosts, key.algorithm, base64.b64encode(key.public_data))
            # We append in one write. ssh takes no lock, so replacing the file could lose a line that it is adding.
            line = line if data.endswith(b"\n") or not data else b"\n" + line
            if file.write(line) != len(line):
                file.truncate(len(data))
                raise OSError(0, "the disk is full")
    return present


def _split(line: bytes) -> tuple[Marker, bytes, bytes]:
    """Return a line's marker, its hosts and its `TYPE BASE64`. Raises ValueError."""
    fields = line.split(None, 4)
    try:
        marker = Marker(fields.pop(0)) if line.startswith(b"@") else Marker.NONE
    except ValueError:
        raise ValueError("the marker is neither @cert-authority nor @revoked") from None
    if len(fields) < 3 or not _BASE64.fullmatch(fields[2]):
        raise ValueError("it is not HOSTS TYPE KEY")
    key_text = fields[1] + b" " + fields[2]
    if len(line) <= MAX_LINE:
        return marker, fields[0], key_text
    # Skipping a revocation would accept a key that ssh refuses, so one with too many hosts to match holds for them all.
    if marker is Marker.REVOKED and len(key_text) <= MAX_LINE:
        return marker, b"*", key_text
    raise ValueError(f"it is longer than {MAX_LINE} bytes")


def _matching(hosts: bytes, names: Sequence[str]) -> list[str]:
    """Return the `names` that a line's patterns or its hashed name stand for. Raises ValueError for a damaged hash."""
    if not hosts.startswith(b"|"):
        patterns = hosts.decode("utf-8", "replace").lower().split(",")
        return [name for name in names if matches(name, patterns)]
    try:
        _, version, salt, digest = hosts.split(b"|")
        salt = binascii.a2b_base64(salt)
        digest = binascii.a2b_base64(digest)
    except ValueError:
        version = b""
    if version != b"1" or len(salt) != _HASH_SIZE or len(digest) != _HASH_SIZE:
        raise ValueError("the hashed name is damaged")
    hashes = _hashes(salt, [name.encode() for name in names])
    return [name for name, hashed in zip(names, hashes, strict=True) if hashed == digest]


def _hashes(salt: bytes, names: list[bytes]) -> list[bytes]:
    """Return the HMAC-SHA1 of each name, which is how HashKnownHosts hides it.

    The HMAC is spelt out for speed. `hmac.digest` drops the GIL at every call, and beside busy relays waits long to get
    it back. `hmac.new` makes the search of a large file about a third slower.
    """
    key = salt.ljust(64, b"\0")
    inner = key.translate(_INNER)
    outer = key.translate(_OUTER)
    return [sha1(outer + sha1(inner + name).digest()).digest() for name in names]
