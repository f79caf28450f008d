"""Listing a PKCS#11 provider's public keys, and signing with their private halves. It needs the `pkcs11` extra.

Both functions block. As in ssh, listing needs no PIN, so none is asked for a key that the server would not take.
"""

import hashlib
import threading
from typing import Any, NamedTuple

import asyncssh
import pkcs11
from asyncssh.packet import MPInt, String
from pkcs11 import Attribute, KeyType, Mechanism, ObjectClass, TokenFlag
from pkcs11.util.ec import encode_ec_public_key
from pkcs11.util.rsa import encode_rsa_public_key

from tunnelkit.ssh.trust.known_hosts import wire_type

MAX_KEYS = 64

# Many cards can only sign a finished digest. For RSA it follows a header that names the hash (RFC 8017, section 9.2).
_DIGESTS = {
    "ssh-rsa": ("sha1", "3021300906052b0e03021a05000414"),
    "rsa-sha2-256": ("sha256", "3031300d060960864801650304020105000420"),
    "rsa-sha2-512": ("sha512", "3051300d060960864801650304020305000440"),
    "ecdsa-sha2-nistp256": ("sha256", ""),
    "ecdsa-sha2-nistp384": ("sha384", ""),
    "ecdsa-sha2-nistp521": ("sha512", ""),
}
_ED25519_SIZE = 32

_lock = threading.Lock()
"""A provider has one login for the whole process, so its users take turns."""


class TokenError(Exception):
    """What the provider or the token has refused, in a few words."""


class WrongPin(TokenError):
    """The token has rejected a PIN. A few more would lock it."""


class TokenKey(NamedTuple):
    """A public key in wire format, and what finds its private half."""

    public: bytes
    token: str
    """The token's label."""
    serial: bytes
    id: bytes
    needs_pin: bool
    is_on_last_try: bool


def list_keys(provider: str) -> list[TokenKey]:
    """Return the RSA, ECDSA and Ed25519 keys of every token that is present. Raises TokenError."""
    keys = []
    try:
        with _lock:
            for token in pkcs11.lib(provider).get_tokens(token_flags=TokenFlag.TOKEN_INITIALIZED):
                has_own_keypad = token.flags & TokenFlag.PROTECTED_AUTHENTICATION_PATH
                needs_pin = bool(token.flags & TokenFlag.LOGIN_REQUIRED and not has_own_keypad)
                is_on_last_try = bool(token.flags & (TokenFlag.USER_PIN_FINAL_TRY | TokenFlag.USER_PIN_LOCKED))
                with token.open() as session:
                    for key in list(session.get_objects({Attribute.CLASS: ObjectClass.PUBLIC_KEY})):
                        if public := _wire_format(key):
                            keys.append(TokenKey(public, token.label, token.serial, key.id, needs_pin, is_on_last_try))
    except (pkcs11.PKCS11Error, RuntimeError) as error:
        raise TokenError(str(error) or type(error).__name__) from None
    return keys[:MAX_KEYS]


def sign(provider: str, key: TokenKey, pin: str | None, data: bytes, rsa_algorithm: str | None) -> bytes:
    """Return a signature in SSH's wire format. Raises TokenError."""
    algorithm = rsa_algorithm or wire_type(key.public).decode()
    if algorithm in _DIGESTS:
        name, header = _DIGESTS[algorithm]
        data = bytes.fromhex(header) + hashlib.new(name, data).digest()
    try:
        with _lock:
            token = pkcs11.lib(provider).get_token(token_label=key.token, token_serial=key.serial)
            has_own_keypad = token.flags & TokenFlag.PROTECTED_AUTHENTICATION_PATH
            with token.open(user_pin=pkcs11.PROTECTED_AUTH if has_own_keypad else pin) as session:
                private = session.get_key(ObjectClass.PRIVATE_KEY, id=key.id)
                mechanism = {KeyType.RSA: Mechanism.RSA_PKCS, KeyType.EC: Mechanism.ECDSA}.get(private.key_type)
                again = {"pin": pin} if private[Attribute.ALWAYS_AUTHENTICATE] else {}
                signature = private.sign(data, mechanism=mechanism or Mechanism.EDDSA, **again)
    except (pkcs11.PinIncorrect, pkcs11.PinLenRange, pkcs11.PinInvalid):
        raise WrongPin("the PIN is wrong") from None
    except (pkcs11.PKCS11Error, RuntimeError) as error:
        raise TokenError(str(error) or type(error).__name__) from None
    if algorithm.startswith("ecdsa-"):
        half = len(signature) // 2
        signature = MPInt(int.from_bytes(signature[:half])) + MPInt(int.from_bytes(signature[half:]))
    return String(algorithm) + String(signature)


def _wire_format(key: Any) -> bytes | None:
    """Return None for a key that SSH cannot use."""
    try:
        if key.key_type == KeyType.EC_EDWARDS:
            point = key[Attribute.EC_POINT]  # It may be wrapped in two bytes of DER.
            return String("ssh-ed25519") + String(point[-_ED25519_SIZE:]) if len(point) <= _ED25519_SIZE + 2 else None
        encode = {KeyType.RSA: encode_rsa_public_key, KeyType.EC: encode_ec_public_key}[key.key_type]
        return asyncssh.import_public_key(encode(key)).public_data
    except (KeyError, ValueError):
        return None
