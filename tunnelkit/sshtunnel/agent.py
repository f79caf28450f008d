"""The two requests of the ssh-agent protocol that this package needs: to list keys, and to sign.

A paramiko key object cannot always give up its private half: an Ed25519 key has no public way to, and an agent's or a
smart card's key does not have it. Every one can sign, though, so tunnelkit is given an agent that asks the object to.
"""

import contextlib
import io
import os
import socket
import tempfile
import threading
from typing import Protocol, runtime_checkable

from tunnelkit.sshtunnel.acceptor import Acceptor

# Message numbers and signature flags, as the protocol defines them.
_FAILURE = bytes([5])
_LIST = bytes([11])
_LIST_ANSWER = bytes([12])
_SIGN = bytes([13])
_SIGN_ANSWER = bytes([14])
_RSA_ALGORITHMS = {2: "rsa-sha2-256", 4: "rsa-sha2-512"}

_INTEGER_SIZE = 4
_MAX_FIELD = 256 * 1024
"""OpenSSH's own limit on a message."""

_PATIENCE = 2.0
"""Seconds after which a silent agent is passed over, as in the rest of tunnelkit."""


class _Message(Protocol):
    def asbytes(self) -> bytes: ...


@runtime_checkable
class KeyObject(Protocol):
    """The part of paramiko's `PKey` that is used here."""

    def asbytes(self) -> bytes: ...

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> _Message | bytes: ...


def key_type(blob: bytes) -> str:
    """The type that a public key or a certificate in wire format starts with, such as `ssh-ed25519`."""
    return _read_field(io.BytesIO(blob)).decode("ascii", "replace")


def offered_blob(key: KeyObject) -> bytes:
    """What paramiko would show the server: the key's certificate if it has one, and otherwise its public half."""
    certificate = getattr(key, "public_blob", None)  # set by `load_certificate`
    if certificate is not None:
        return bytes(certificate.key_blob)
    return getattr(key, "blob", None) or key.asbytes()  # an AgentKey keeps either kind in `blob`


def list_agent() -> list[bytes]:
    """The public keys and certificates of the user's agent, in wire format. With no working agent there are none."""
    path = os.environ.get("SSH_AUTH_SOCK")
    if not path or os.name != "posix":
        return []
    try:
        with socket.socket(socket.AF_UNIX) as agent, agent.makefile("rb") as reader:
            agent.settimeout(_PATIENCE)
            agent.connect(path)
            agent.sendall(_field(_LIST))
            answer = io.BytesIO(_read_field(reader))
        if answer.read(1) != _LIST_ANSWER:
            return []
        blobs = []
        for _ in range(_read_integer(answer)):
            blobs.append(_read_field(answer))
            _read_field(answer)  # the comment
        return blobs
    except (OSError, EOFError):
        return []


class SigningAgent:
    """An agent for one key object. It owns a socket at `path`, in a folder that only this user can enter."""

    def __init__(self, key: KeyObject) -> None:
        """Start serving. Raises OSError."""
        if os.name != "posix":
            raise OSError("A key object needs unix sockets. Give ssh_pkey the path of the key's file.")
        self._key = key
        self._signing = threading.Lock()
        with contextlib.ExitStack() as owned:
            folder = owned.enter_context(tempfile.TemporaryDirectory(prefix="tunnelkit-"))
            self.path = os.path.join(folder, "agent")
            listener = owned.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(self.path)
            owned.callback(Acceptor(listener, self._serve).close)
            self._owned = owned.pop_all()

    def close(self) -> None:
        self._owned.close()

    def _serve(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError), client.makefile("rb") as reader:
            while True:
                request = io.BytesIO(_read_field(reader))
                client.sendall(_field(self._answer(request)))

    def _answer(self, request: io.BytesIO) -> bytes:
        kind = request.read(1)
        if kind == _LIST:
            count = (1).to_bytes(_INTEGER_SIZE)
            return _LIST_ANSWER + count + _field(offered_blob(self._key)) + _field(b"ssh_pkey")
        if kind != _SIGN:
            return _FAILURE
        _read_field(request)  # which key to use, though there is only one
        data = _read_field(request)
        algorithm = _RSA_ALGORITHMS.get(_read_integer(request))
        try:
            with self._signing:  # an AgentKey has one connection to its own agent
                signature = self._key.sign_ssh_data(data, algorithm)
        except Exception:  # the object is the program's; the login then fails and reports the refusal to sign
            return _FAILURE
        return _SIGN_ANSWER + _field(signature if isinstance(signature, bytes) else signature.asbytes())


def _field(data: bytes) -> bytes:
    return len(data).to_bytes(_INTEGER_SIZE) + data


def _read_field(reader: io.BufferedIOBase) -> bytes:
    return _read_exactly(reader, _read_integer(reader))


def _read_integer(reader: io.BufferedIOBase) -> int:
    return int.from_bytes(_read_exactly(reader, _INTEGER_SIZE))


def _read_exactly(reader: io.BufferedIOBase, size: int) -> bytes:
    data = reader.read(min(size, _MAX_FIELD))
    if len(data) != size:
        raise EOFError("The agent's message is cut short, or too long.")
    return data
