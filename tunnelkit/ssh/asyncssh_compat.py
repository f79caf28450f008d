"""Every use of asyncssh's private attributes, on our own connections and channels only.

Nothing here checks that an attribute exists. pyproject.toml caps asyncssh's version, and
tests/ssh/test_asyncssh_compat.py fails when a release moves a name that we use. Encryption, packet framing and key
exchange are not touched, and asyncssh's classes and modules are never patched, so its other users in this process see
no change.
"""

import inspect
import os
import pathlib
import types
from collections.abc import Awaitable, Callable
from typing import Any

import asyncssh
import asyncssh.config
from asyncssh.constants import MSG_CHANNEL_WINDOW_ADJUST, MSG_IGNORE, MSG_REQUEST_FAILURE, MSG_UNIMPLEMENTED


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class SilentLogger:
    """A logger that does nothing. It replaces a connection's own, which formats a line for every packet."""

    debug1 = debug2 = info = warning = error = packet = staticmethod(_nothing)

    def get_child(self, child: str = "", context: str = "") -> "SilentLogger":
        """Return this logger, so that the connection's channels are silent too."""
        return self


def silence(connection: Any) -> None:
    """Stop all of asyncssh's logging for one connection."""
    connection._logger = SilentLogger()
    silence_packets(connection)


def silence_packets(handler: Any) -> None:
    """Stop a connection or a channel from preparing a log line for each packet."""
    handler.log_sent_packet = handler.log_received_packet = _nothing


def streamline(connection: Any, may_use_cbc: bool) -> None:
    """Stop the needless work that asyncssh does for each packet. Call it after the login.

    Besides logging, asyncssh sends an empty IGNORE packet before each real one. That defends CBC ciphers and does
    nothing for the others, so it is kept only if the connection `may_use_cbc`.
    """
    silence(connection)
    send = connection.send_packet

    def send_packet(kind: int, *args: bytes, handler: object = None) -> None:
        if kind != MSG_IGNORE:
            send(kind, *args, handler=handler)

    if not may_use_cbc:
        connection.send_packet = send_packet


async def ping(connection: Any) -> None:
    """Send one keepalive and wait for its answer, or for the connection to end."""
    await connection._make_global_request(b"keepalive@openssh.com")


def count_unimplemented_as_refusal(connection: Any) -> None:
    """Treat an UNIMPLEMENTED packet as the refusal of the oldest global request. Call it after the login.

    Some servers answer a keepalive that way. asyncssh would keep waiting, and give the keepalive the reply that
    belongs to the next request. After the login we send nothing else that a server may not know.
    """
    handlers = connection._packet_handlers

    def unimplemented(self: Any, kind: int, number: int, packet: object) -> None:
        if self._global_request_waiters:
            handlers[MSG_REQUEST_FAILURE](self, MSG_REQUEST_FAILURE, number, packet)

    connection._packet_handlers = handlers | {MSG_UNIMPLEMENTED: unimplemented}


def watch_host_key(
    connection: Any, seen: Callable[[bytes], None], second_opinion: Callable[[], asyncssh.SSHKey | None]
) -> None:
    """Call `seen` with the host key or certificate in wire format. The public callbacks never show a certificate.

    If asyncssh rejects what the host showed, `second_opinion` may return a key for the host to prove all the same.
    """
    validate = connection.validate_server_host_key

    def validate_server_host_key(key_data: bytes, sig: bytes) -> object:
        seen(key_data)
        try:
            return validate(key_data, sig)
        except asyncssh.HostKeyNotVerifiable:
            if (key := second_opinion()) is None:
                raise
            return key

    connection.validate_server_host_key = validate_server_host_key


def offer_ticket(
    connection: Any, context: object, on_asked: Callable[[], None], before_sending: Callable[[], Awaitable[None]]
) -> None:
    """Offer a GSSAPI `context`, if there is one, once. asyncssh has no callbacks for that way to log in.

    `on_asked` is called if the server takes tickets, and `before_sending` is awaited before one is offered.
    """
    unused = [context] if context else []
    send = connection.send_userauth_request

    def gss_mic_auth_requested() -> bool:
        on_asked()
        return bool(unused)

    async def send_userauth_request(method: bytes, *args: bytes, **kwargs: object) -> None:
        if method == b"gssapi-with-mic":
            await before_sending()
        await send(method, *args, **kwargs)

    connection.gss_mic_auth_requested = gss_mic_auth_requested
    connection.get_gss_context = unused.pop
    connection.send_userauth_request = send_userauth_request


async def bind_agent(connection: Any, agent: asyncssh.SSHAgentClient) -> None:
    """Tell an agent which host it is signing for, so that it can enforce a key's destination limits."""
    await connection._bind_agent(agent)


def take_over_window(channel: Any) -> None:
    """Stop asyncssh from refilling a channel's receive window, so that only `grant` does."""
    channel._init_recv_window = 0  # asyncssh refills the window once it is below half of this.
    silence_packets(channel)


def grant(channel: Any, size: int) -> None:
    """Let the gateway send `size` more bytes on a channel whose window was taken over."""
    channel._recv_window += size
    channel.send_packet(MSG_CHANNEL_WINDOW_ADJUST, size.to_bytes(4, "big"))


def send_window(channel: Any) -> int:
    """Return how many more bytes the gateway lets a channel send. It adds to this as it passes data on."""
    return int(channel._send_window)


def withhold_agent(channel: Any) -> None:
    """Keep one new session from asking for agent forwarding, which asyncssh sets for a whole connection."""
    send = channel._send_request

    def send_request(request: bytes, *args: bytes, **kwargs: object) -> None:
        if request != b"auth-agent-req@openssh.com":
            send(request, *args, **kwargs)

    channel._send_request = send_request


# asyncssh looks up the local user name and home folder for every connection, though with our options it uses neither.
# That fails for a uid with no passwd entry, as in many containers, and setting USER and HOME would change the whole
# process. So the rest of this file makes private copies of the functions on the way, which see stand-ins.


def _with_globals(function: Any, **names: object) -> Any:
    """Return a copy of `function` in which some global `names` mean something else."""
    plain = inspect.unwrap(function)
    copy = types.FunctionType(plain.__code__, plain.__globals__ | names, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy


class _ConfigWithoutHome(asyncssh.config.SSHConfig):
    __init__ = _with_globals(asyncssh.config.SSHConfig.__init__, Path=lambda *parts: pathlib.Path(os.devnull))


class _ClientOptions(asyncssh.SSHClientConnectionOptions):
    prepare = _with_globals(
        asyncssh.SSHClientConnectionOptions.prepare,
        getpass=types.SimpleNamespace(getuser=lambda: "nobody"),
        SSHClientConfig=type("ClientConfig", (asyncssh.config.SSHClientConfig, _ConfigWithoutHome), {}),
    )


class _ServerOptions(asyncssh.SSHServerConnectionOptions):
    prepare = _with_globals(
        asyncssh.SSHServerConnectionOptions.prepare,
        SSHServerConfig=type("ServerConfig", (asyncssh.config.SSHServerConfig, _ConfigWithoutHome), {}),
    )


class _ServerConnection(asyncssh.SSHServerConnection):
    reload_config = _with_globals(asyncssh.SSHServerConnection.reload_config, SSHServerConnectionOptions=_ServerOptions)


connect: Callable[..., Awaitable[asyncssh.SSHClientConnection]] = _with_globals(
    asyncssh.connect, SSHClientConnectionOptions=_ClientOptions
)
"""`asyncssh.connect`, for any uid."""

listen: Callable[..., Awaitable[asyncssh.SSHAcceptor]] = _with_globals(
    asyncssh.listen, SSHServerConnectionOptions=_ServerOptions, SSHServerConnection=_ServerConnection
)
"""`asyncssh.listen`, for any uid."""
