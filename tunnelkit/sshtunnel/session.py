"""One run of a forwarder, from `start()` to `stop()`. This is the only module that calls tunnelkit."""

import contextlib
import logging
import math
import os
import socket
import threading
from dataclasses import dataclass, field
from datetime import timedelta

import tunnelkit
from tunnelkit import sshtunnel
from tunnelkit.sshtunnel.addresses import SSH_PORT, Address, Binding, bracketed
from tunnelkit.sshtunnel.agent import KeyObject
from tunnelkit.sshtunnel.keys import Key
from tunnelkit.sshtunnel.login import Attempt, Login
from tunnelkit.sshtunnel.proxy import Detour, Proxy, open_detour

_LOGIN_PATIENCE = 60.0
"""Seconds to connect and log in: paramiko allows 15 for the banner, 15 for the handshake and 30 for the login."""

_UNLIMITED_TARGET_TIMEOUT = 3600.0
"""What paramiko makes of a TUNNEL_TIMEOUT of None."""

_PROBE_MARGIN = 1.1
"""A probe outwaits the target's timeout by this factor, so that it sees the verdict."""

_LEAST_SILENCE = 30.0
"""Seconds before a link counts as dead. sshtunnel's keepalives never end one, so programs set very short intervals."""

_LEAST_KEEPALIVES = 3
"""Unanswered keepalives before a link counts as dead, as in ssh."""

_FOR_EVER = timedelta(days=365)
"""Close to the longest duration that tunnelkit takes."""

_IGNORED_BY_SSHTUNNEL = (
    "IgnoreUnknown=*",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "KnownHostsCommand=none",
    "NoHostAuthenticationForLocalhost=no",
    "Tunnel=no",
    "VerifyHostKeyDNS=no",
)
"""Switches off what an ssh_config may hold that sshtunnel passes over, and tunnelkit would act on or refuse."""

_EVENT_LEVELS = {"target_error": logging.ERROR, "failed": logging.ERROR, "reconnecting": logging.WARNING}


@dataclass(frozen=True, kw_only=True)
class SessionPlan:
    """A forwarder's attributes as they are at `start()`. None leaves the choice to ssh_config."""

    host: str
    port: int | None
    user: str | None
    host_key: str | None
    proxy: Proxy | None
    login: Login
    keys: list[Key | KeyObject]
    password: str | bytes | None = field(repr=False)
    keepalive: float
    compression: bool | None
    max_connections: int | None
    holds_process: bool
    """Whether the program cannot exit until the session is closed."""
    waits_for_clients: bool
    """Whether closing without force lets open connections finish."""


class Session:
    """Owns a tunnel, its listeners, and the helpers that its login and its proxy need."""

    def __init__(self, plan: SessionPlan, logger: logging.Logger) -> None:
        """Connect and log in, with no listener yet. Raises TunnelError or OSError, having released everything."""
        self.bindings: list[Binding] = []
        """The tunnels that are listening, with their real addresses."""
        self._plan = plan
        self._logger = logger
        self._forwards: dict[Address, tunnelkit.BlockingForward] = {}
        self._target_timeout = sshtunnel.TUNNEL_TIMEOUT or _UNLIMITED_TARGET_TIMEOUT
        self._pid = os.getpid()
        self._logged_in = False
        with contextlib.ExitStack() as owned:
            self._tunnel = self._log_in(owned)
            self._owned = owned.pop_all()
        self._logged_in = True
        if plan.holds_process:
            closed = threading.Event()
            threading.Thread(target=closed.wait, name="tunnelkit-not-daemon", daemon=False).start()
            self._owned.callback(closed.set)

    @property
    def is_connected(self) -> bool:
        return self._tunnel.status().state == "up"

    def listen(self, wanted: Binding) -> None:
        """Add a listener. Raises TunnelError or OSError."""
        target = f"{bracketed(wanted.remote[0])}:{wanted.remote[1]:d}"
        local = wanted.local
        if isinstance(local, str):
            forward = self._tunnel.forward(f"{os.path.abspath(local)}:{target}")
        else:
            host, port = local
            if ":" not in host:  # sshtunnel listens on a name's IPv4 address, and reports that address
                host = socket.gethostbyname(host)
            forward = self._tunnel.forward(f"{bracketed(host)}:{port:d}:{target}")
            local = (host, forward.port)
        self._forwards[local] = forward
        self.bindings.append(Binding(local, wanted.remote))
        self._logger.info("Listening: %s.", self.bindings[-1])

    def probe(self, local: Address) -> bool:
        """Whether a client of this listener reaches its target. It sends the target nothing but an end of file."""
        if not self.is_connected:
            return False
        forward = self._forwards[local]
        failures = self._failures(forward)
        try:
            with _dial(forward, local) as client:
                client.settimeout(self._target_timeout * _PROBE_MARGIN)
                client.shutdown(socket.SHUT_WR)  # most servers then hang up, which spares the wait
                client.recv(1)
        except TimeoutError:
            return self.is_connected  # a failure would have shown by now
        except OSError:
            return False
        return self._failures(forward) == failures  # a unix socket has no reset, so a failure looks like an end of file

    def close(self, force: bool) -> None:
        if os.getpid() != self._pid:  # a forked child must leave its parent's helpers alone
            return
        with self._owned:
            self._tunnel.close(drain=self._plan.waits_for_clients and not force)

    def _log_in(self, owned: contextlib.ExitStack) -> tunnelkit.BlockingTunnel:
        plan = self._plan
        detour = open_detour(plan.proxy, (plan.host, plan.port or SSH_PORT), owned)
        rejections: list[str] = []
        for attempt in plan.login.attempts(plan.keys, plan.password, owned):
            try:
                return self._connect(attempt, detour)
            except tunnelkit.AuthError as rejection:
                self._logger.debug("%s", rejection)
                rejections += str(rejection).splitlines()
            except tunnelkit.GatewayError as error:
                # The rejections may be the real cause: servers ban them, and a socket as proxy serves only one try.
                raise tunnelkit.GatewayError("\n".join([*rejections, str(error)])) from error
        reasons = dict.fromkeys(filter(None, [plan.login.problem, *rejections]))
        raise tunnelkit.AuthError("\n".join(reasons) or "There is no key or password to log in with.")

    def _connect(self, attempt: Attempt, detour: Detour) -> tunnelkit.BlockingTunnel:
        plan = self._plan
        options = [*attempt.options, *detour.options, *_IGNORED_BY_SSHTUNNEL]
        if plan.compression is not None:
            options.append(f"Compression={'yes' if plan.compression else 'no'}")
        if plan.keepalive > 0:
            count = max(_LEAST_KEEPALIVES, math.ceil(_LEAST_SILENCE / plan.keepalive))
            options.append(f"ServerAliveCountMax={count}")
        return tunnelkit.start(
            bracketed(plan.host),
            on_event=self._log_event,
            port=detour.port or plan.port,
            user=plan.user,
            ssh_config=plan.login.config,
            ssh_option=options,
            key=attempt.key,
            key_passphrase=attempt.passphrase,
            password=attempt.password,
            host_key=plan.host_key,
            host_key_policy=None if os.environ.get("TUNNELKIT_HOST_KEY_POLICY") else "accept-new",
            connect_timeout=max(sshtunnel.SSH_TIMEOUT or 0, _LOGIN_PATIENCE),
            target_timeout=self._target_timeout,
            keepalive=plan.keepalive,
            max_connections=plan.max_connections,
            drain=_FOR_EVER if plan.waits_for_clients else None,
            reverse=[],
            socks=[],
        )

    def _failures(self, forward: tunnelkit.BlockingForward) -> int:
        statuses = self._tunnel.status().forwards
        return sum(sum(status.errors.values()) for status in statuses if status.name == forward.name)

    def _log_event(self, event: tunnelkit.Event) -> None:
        # A rejected key is no error while there is another to try.
        level = _EVENT_LEVELS.get(event.kind, logging.INFO) if self._logged_in else logging.DEBUG
        self._logger.log(level, "%s", event.message)


def _dial(forward: tunnelkit.BlockingForward, local: Address) -> socket.socket:
    if isinstance(local, tuple):
        return socket.create_connection((forward.host, forward.port))
    client = socket.socket(socket.AF_UNIX)
    try:
        client.connect(forward.address)
    except OSError:
        client.close()
        raise
    return client
