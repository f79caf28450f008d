"""Every use of asyncssh's private attributes, on our own connections and channels only.

Each function checks the attributes and signatures that it needs, and otherwise leaves asyncssh's plain behaviour in
place, which is slower but correct. tests/ssh/test_asyncssh_compat.py fails when a release of asyncssh moves it.
Encryption, packet framing and key exchange are not touched.
"""

import functools
import getpass
import inspect
import os
import pathlib
import types
from collections.abc import Callable
from typing import Any

import asyncssh
import asyncssh.config

_MSG_IGNORE = 2
_MSG_UNIMPLEMENTED = 3
_MSG_REQUEST_FAILURE = 82
_MSG_CHANNEL_WINDOW_ADJUST = 93


def _nothing(*args: object, **kwargs: object) -> None:
    pass


class SilentLogger:
    """Takes the place of a connection's logger, which formats a line for every packet."""

    debug1 = debug2 = info = warning = error = packet = staticmethod(_nothing)

    def get_child(self, child: str = "", context: str = "") -> "SilentLogger":
        return self


def has(thing: object, *names: str) -> bool:
    return all(hasattr(thing, name) for name in names)


def _takes(thing: object, method: str, *parameters: str) -> bool:
    """Whether a method exists and has exactly these parameters."""
    function = getattr(type(thing), method, None)
    return has(thing, method) and _parameters(function) == ("self", *parameters)


@functools.cache
def _parameters(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters) if callable(function) else ()


def silence(connection: Any) -> None:
    if has(connection, "_logger"):
        connection._logger = SilentLogger()
    silence_packets(connection)


def silence_packets(handler: Any) -> None:
    if has(handler, "log_sent_packet", "log_received_packet"):
        handler.log_sent_packet = handler.log_received_packet = _nothing


def streamline(connection: Any, may_use_cbc: bool) -> None:
    """After login, stop the work that asyncssh does for each packet and that nobody reads."""
    silence(connection)
    # The empty packet before each real one defends CBC ciphers, and does nothing for the others.
    if _takes(connection, "send_packet", "pkttype", "args", "handler") and not may_use_cbc:
        send = connection.send_packet

        def send_packet(kind: int, *args: bytes, handler: object = None) -> None:
            if kind != _MSG_IGNORE:
                send(kind, *args, handler=handler)

        connection.send_packet = send_packet


def can_ping(connection: object) -> bool:
    return _takes(connection, "_make_global_request", "request", "args")


async def ping(connection: Any) -> None:
    """Send one keepalive and wait for its answer, or for the connection to end."""
    await connection._make_global_request(b"keepalive@openssh.com")


def count_unimplemented_as_refusal(connection: Any) -> None:
    """Some servers answer a keepalive with UNIMPLEMENTED. asyncssh would give that request the next one's reply."""
    handlers = getattr(connection, "_packet_handlers", {})
    if {_MSG_UNIMPLEMENTED, _MSG_REQUEST_FAILURE} <= handlers.keys() and has(connection, "_global_request_waiters"):

        def unimplemented(self: Any, kind: int, number: int, packet: object) -> None:
            if self._global_request_waiters:  # After the login we send nothing else that a server may not know.
                handlers[_MSG_REQUEST_FAILURE](self, _MSG_REQUEST_FAILURE, number, packet)

        connection._packet_handlers = handlers | {_MSG_UNIMPLEMENTED: unimplemented}


def watch_host_key(
    connection: Any, seen: Callable[[bytes], None], second_opinion: Callable[[], asyncssh.SSHKey | None]
) -> None:
    """Call `seen` with the host key or certificate as sent; the public callbacks never show a certificate.

    If asyncssh rejects that, `second_opinion` may give the key that the host is to prove all the same.
    """
    if _takes(connection, "validate_server_host_key", "key_data", "sig"):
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


async def bind_agent(connection: Any, agent: asyncssh.SSHAgentClient) -> None:
    """Tell an agent of our own which host it is signing for."""
    if _takes(connection, "_bind_agent", "agent"):
        await connection._bind_agent(agent)


def take_over_window(channel: Any) -> bool:
    """Stop asyncssh refilling a channel's receive window, so that only `grant` does. False if it cannot be done."""
    if not has(channel, "_init_recv_window", "_recv_window") or not _takes(channel, "send_packet", "pkttype", "args"):
        return False
    channel._init_recv_window = 0  # it refills once the window is below half of this
    silence_packets(channel)
    return True


def grant(channel: Any, size: int) -> None:
    """Let the gateway send `size` more bytes on a channel whose window was taken over."""
    channel._recv_window += size
    channel.send_packet(_MSG_CHANNEL_WINDOW_ADJUST, size.to_bytes(4, "big"))


def withhold_agent(channel: Any) -> None:
    """Keep one new session from asking for agent forwarding, which asyncssh sets for a whole connection."""
    if _takes(channel, "_send_request", "request", "args", "want_reply"):
        send = channel._send_request

        def send_request(request: bytes, *args: bytes, **kwargs: object) -> None:
            if request != b"auth-agent-req@openssh.com":
                send(request, *args, **kwargs)

        channel._send_request = send_request


async def connect(host: str, port: int, **options: Any) -> asyncssh.SSHClientConnection:
    """`asyncssh.connect`, also for a uid that has no name or no home, as in many containers."""
    plain = asyncssh.connect if _has_account() else _connect_without_account()
    connection: asyncssh.SSHClientConnection = await plain(host, port, **options)
    return connection


def _has_account() -> bool:
    try:
        getpass.getuser()
    except (KeyError, OSError):
        return False
    return os.path.expanduser("~") != "~"


@functools.cache
def _connect_without_account() -> Any:
    """asyncssh insists on a user name and a home, though with our options it uses neither.

    Setting variables would change the whole process. So this is a private copy of the three functions on the way,
    which see stand-ins for the names that they would look those up with.
    """

    class Base(asyncssh.config.SSHConfig):
        __init__ = _seeing(asyncssh.config.SSHConfig.__init__, Path=lambda *parts: pathlib.Path(os.devnull))

    class Config(asyncssh.config.SSHClientConfig, Base):
        pass

    class Options(asyncssh.SSHClientConnectionOptions):
        prepare = _seeing(
            asyncssh.SSHClientConnectionOptions.prepare,
            getpass=types.SimpleNamespace(getuser=lambda: "nobody"),
            SSHClientConfig=Config,
        )

    return _seeing(inspect.unwrap(asyncssh.connect), SSHClientConnectionOptions=Options)


def _seeing(function: Any, **names: object) -> Any:
    """A copy of a function, for which some global names mean something else."""
    copy = types.FunctionType(
        function.__code__, function.__globals__ | names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
