"""The filter between the gateway and a forwarded agent.

The gateway may list the allowed keys, sign with them, and say which host a signature is for. All else is refused.
asyncssh sends the gateway's agent channels to a socket path, so the filter listens on a private one.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Collection

from asyncssh.packet import PacketDecodeError, SSHPacket, String, UInt32

from tunnelkit.config.values import fingerprint, key_id
from tunnelkit.errors import SettingsError
from tunnelkit.model.secrets import shown
from tunnelkit.runtime.fork import keep_from_forks
from tunnelkit.runtime.tasks import ClientSet, CrashHandler
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.login.keytext import MAX_KEY
from tunnelkit.ssh.trust.known_hosts import key_fingerprint

log = logging.getLogger(__name__)

MAX_MESSAGE = 256 * 1024
"""The longest message in either direction, in bytes. It is ssh-agent's own limit."""

MAX_CLIENTS = 256
"""How many connections the gateway may have to the agent at once."""

_FAILURE, _LIST, _LIST_ANSWER, _SIGN, _SIGN_ANSWER = (bytes([kind]) for kind in (5, 11, 12, 13, 14))
_BIND = bytes([27]) + String("session-bind@openssh.com")
"""The start of the request that binds a connection to a host. It is safe, as it only narrows what may be signed."""


async def answer(
    request: bytes,
    agent: Callable[[bytes], Awaitable[bytes]],
    allowed: Collection[str] | None,
    on_sign: Callable[[str], None],
) -> bytes:
    """Return the reply to one message from the gateway. Only what is allowed is passed to the real `agent`.

    `allowed` holds fingerprints, and None allows every key. `on_sign` gets the fingerprint of each key that has signed.
    """

    def is_allowed(key: bytes) -> bool:
        return allowed is None or fingerprint(key) in allowed or key_fingerprint(key) in allowed

    with contextlib.suppress(PacketDecodeError):
        if request == _LIST:
            reply = await agent(request)
            if reply[:1] == _LIST_ANSWER:
                packet = SSHPacket(reply[1:])
                keys = [(packet.get_string(), packet.get_string()) for _ in range(packet.get_uint32())]
                kept = [String(key) + String(note) for key, note in keys if is_allowed(key)]
                return _LIST_ANSWER + UInt32(len(kept)) + b"".join(kept)
        elif request.startswith(_BIND):
            return await agent(request)
        elif request[:1] == _SIGN:
            key = SSHPacket(request[1:]).get_string()
            if is_allowed(key):
                reply = await agent(request)
                if reply[:1] == _SIGN_ANSWER:
                    on_sign(key_fingerprint(key))
                    return reply
    return _FAILURE


class AgentFilter:
    """The filter's server. It owns a private socket, its folder and its clients, from `start` to `close`."""

    def __init__(self, gateway: Hop, on_sign: Callable[[str], None], on_crash: CrashHandler) -> None:
        self._gateway = gateway
        self._on_sign = on_sign
        self._agent_path = gateway.config.forward_agent_path or gateway.config.identity_agent
        self._allowed: set[str] | None = None
        self._owned = contextlib.ExitStack()
        self._clients = ClientSet(self._serve, MAX_CLIENTS, on_crash)

    async def start(self) -> str | None:
        """Listen, and return the socket's path, or None if no agent is to be forwarded. Raises SettingsError."""
        gateway = self._gateway
        settings = gateway.settings
        if not (gateway.config.forward_agent if settings.forward_agent is None else settings.forward_agent):
            return None
        if sys.platform == "win32":
            if settings.forward_agent:
                raise SettingsError("Forwarding the agent needs a Unix system. Leave out forward_agent (-A).")
            log.warning("The agent is not forwarded, as that needs a Unix system.")
            return None
        if gateway.policy == "insecure" and not gateway.pins:
            refusal = (
                "The agent is not forwarded under host_key_policy insecure: an impostor could sign with your keys."
            )
            if settings.forward_agent:
                raise SettingsError(f"{refusal} Trust or pin the host key, or leave out forward_agent (-A).")
            log.warning("%s", refusal)
            return None
        if settings.forward_agent_keys is not None:
            self._allowed = {await in_thread(_fingerprint_of, key) for key in settings.forward_agent_keys}
        if not self._agent_path:
            log.warning("There is no agent to forward: SSH_AUTH_SOCK is not set.")
            return None
        try:
            folder = tempfile.mkdtemp(prefix="tunnelkit-")
            self._owned.callback(shutil.rmtree, folder, ignore_errors=True)
            path = os.path.join(folder, "agent")
            sock = self._owned.enter_context(socket.socket(socket.AF_UNIX))
            keep_from_forks(sock)
            sock.bind(path)
            server = await asyncio.start_server(self._clients.accept, sock=sock)
            self._owned.callback(server.close)
        except OSError as error:
            raise SettingsError(f"Forwarding the agent takes a writable, short TMPDIR: {error}.") from error
        return path

    def close(self) -> None:
        """Stop listening, end every client, and remove the socket."""
        self._owned.close()
        self._clients.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one client of the gateway's over a single connection to the real agent.

        The agent ties a session-bind request to its connection, so a second connection would escape that restriction.
        """
        if sys.platform == "win32":
            return
        try:
            from_agent, to_agent = await asyncio.open_unix_connection(self._agent_path)
        except OSError as error:
            log.warning(
                "The gateway asked for the agent, but %s does not answer: %s.", self._agent_path, error.strerror
            )
            return await self._answer_all(reader, writer, _no_agent)

        async def ask_agent(request: bytes) -> bytes:
            to_agent.write(String(request))
            return await _read(from_agent)

        with contextlib.closing(to_agent):
            await self._answer_all(reader, writer, ask_agent)

    async def _answer_all(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, agent: Callable[[bytes], Awaitable[bytes]]
    ) -> None:
        while True:
            writer.write(String(await answer(await _read(reader), agent, self._allowed, self._on_sign)))
            await writer.drain()


async def _no_agent(request: bytes) -> bytes:
    return _FAILURE


async def _read(reader: asyncio.StreamReader) -> bytes:
    """Read one message. One that is too long raises EOFError, which ends the client."""
    size = int.from_bytes(await reader.readexactly(4))
    if size > MAX_MESSAGE:
        raise EOFError
    return await reader.readexactly(size)


def _fingerprint_of(key: str) -> str:
    """Return the fingerprint for one value of `forward_agent_keys`, which is a fingerprint or a key's path. Blocks."""
    if key.startswith("SHA256:"):
        return key
    for path in (key + ".pub", key):
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            return key_id(file.read(MAX_KEY))
    raise SettingsError(f"forward_agent_keys: {shown(key)} is no public key file. Give a .pub file or SHA256:….")
