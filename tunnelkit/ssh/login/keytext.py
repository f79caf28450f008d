"""Repairing the text of a private key from what CI systems and editors do to it.

Nothing here does I/O, and no error quotes the text.
"""

import base64
import binascii
import re
import textwrap

import webencodings

MAX_KEY = 64 * 1024
"""The most bytes that a key's file or text may have."""

_BEGIN = re.compile(r"-----BEGIN\s+((?:[A-Z0-9]+\s+)?PRIVATE\s+KEY)-----")
_HEADER = re.compile(r"Proc-Type:\s*4,ENCRYPTED|DEK-Info:\s*[A-Z0-9-]+,[0-9A-Fa-f]{16}(?:[0-9A-Fa-f]{16})?")
_PUBLIC = re.compile(r"(?:ssh|ecdsa|sk)-[\w@.-]{1,60}\s+(AAAA[A-Za-z0-9+/]+=*)|BEGIN (?:SSH2 |RSA )?PUBLIC KEY")
_OPENSSH_MAGIC = b"openssh-key-v1\0"
_NO_CIPHER = b"\0\0\0\4none"
_SEQUENCE = rb"0(?:[\x00-\x7f]|\x81.|\x82..)"
_BINARY = {  # This is how each form of key starts, without its armour.
    "OPENSSH PRIVATE KEY": _OPENSSH_MAGIC,
    "PRIVATE KEY": _SEQUENCE + rb"\x02\x01[\x00\x01]0",
    "RSA PRIVATE KEY": _SEQUENCE + rb"\x02\x01\x00\x02",
    "EC PRIVATE KEY": _SEQUENCE + rb"\x02\x01\x01\x04",
    "ENCRYPTED PRIVATE KEY": _SEQUENCE * 2 + rb"\x06",
}


class BadKey(Exception):
    """A key cannot be used. The message completes the sentence "The key …".

    If a public key was given in place of a private one, `public` is that key in wire format.
    """

    def __init__(self, why: str, public: bytes | None = None) -> None:
        super().__init__(why)
        self.public = public


def normalise(data: bytes) -> bytes:
    """Return the private key in `data` as PEM, or raise BadKey.

    The PEM is always rebuilt, because asyncssh compiles the BEGIN line that it is given as a regular expression.
    """
    if len(data) > MAX_KEY:
        raise BadKey(f"is larger than {MAX_KEY} bytes, so it is no private key")
    for _ in range(4):  # The key may be wrapped in base64 up to three times.
        for label, start in _BINARY.items():
            if re.match(start, data, re.DOTALL):
                return _rebuilt(label, base64.b64encode(data).decode() + "-----END")
        text = _unescaped(data)
        if begin := _BEGIN.search(text):
            return _rebuilt(" ".join(begin[1].split()), text[begin.end() :])
        if "PuTTY-User-Key-File" in text:
            raise BadKey("is in PuTTY's format. Convert it: puttygen KEY.ppk -O private-openssh -o KEY")
        if public := _PUBLIC.search(text):
            raise BadKey("is a public key. Give the private one: usually the file without .pub", _decoded(public[1]))
        data = _decoded(text) or b""
    raise BadKey("is not a private key in OpenSSH, PEM or PKCS#8 form. It should start with a -----BEGIN line")


def public_half(pem: bytes) -> bytes | None:
    """Return the public key, in wire format, that an OpenSSH private key carries unencrypted."""
    data = _body(pem)
    if not data.startswith(_OPENSSH_MAGIC):
        return None
    offset = len(_OPENSSH_MAGIC)
    for _ in ("cipher", "kdf", "kdf options"):
        offset += 4 + int.from_bytes(data[offset : offset + 4])
    offset += 4  # This skips the number of keys.
    return data[offset + 4 : offset + 4 + int.from_bytes(data[offset : offset + 4])] or None


def is_encrypted(pem: bytes) -> bool:
    """Whether a key that `normalise` gave takes a passphrase."""
    data = _body(pem)
    if data.startswith(_OPENSSH_MAGIC):
        return not data.startswith(_OPENSSH_MAGIC + _NO_CIPHER)
    return pem.startswith(b"-----BEGIN ENCRYPTED") or b"Proc-Type:" in pem


def _body(pem: bytes) -> bytes:
    return _decoded(b"".join(pem.splitlines()[1:-1]).decode("latin-1")) or b""


def _unescaped(data: bytes) -> str:
    text = webencodings.decode(data, "utf-8")[0].replace("\ufeff", "")
    return re.sub(r"\\{1,4}[nrt]", "\n", text).replace("\\/", "/").strip().strip("\"'`")


def _decoded(text: str | None) -> bytes | None:
    try:
        return binascii.a2b_base64("".join((text or "").split()), strict_mode=True)
    except ValueError:
        return None


def _rebuilt(label: str, rest: str) -> bytes:
    body, end, _ = rest.partition("-----END")
    if not end:
        raise BadKey("is cut short: its -----END line is missing. Copy it again, whole")
    headers = [re.sub(r":\s*", ": ", header) for header in _HEADER.findall(body)]
    encoded = "".join(_HEADER.sub("", body).split())
    if not _decoded(encoded):
        raise BadKey("is damaged between its BEGIN and END lines. Copy it again, whole")
    lines = [*headers, ""] if headers else []
    return "\n".join(
        [f"-----BEGIN {label}-----", *lines, *textwrap.wrap(encoded, 64), f"-----END {label}-----\n"]
    ).encode()
