"""SSHTunnelForwarder: its arguments, and its life from `start()` to `stop()`."""

import atexit
import contextlib
import getpass
import logging
import threading
import warnings
from collections.abc import Sequence
from typing import Any, Self

from tunnelkit.errors import AuthError, TunnelError, UndeliveredError
from tunnelkit.ssh.login.keytext import BadKey
from tunnelkit.sshtunnel import addresses, keys
from tunnelkit.sshtunnel.addresses import SSH_PORT, HostPort, LocalAddress
from tunnelkit.sshtunnel.arguments import one_or_many, refuse_unknown, split_gateway, take_deprecated
from tunnelkit.sshtunnel.credentials import USUAL_CONFIG, Credentials
from tunnelkit.sshtunnel.errors import BaseSSHTunnelForwarderError, HandlerSSHTunnelForwarderError
from tunnelkit.sshtunnel.keys import FilePath, Key, KeyObject
from tunnelkit.sshtunnel.listeners import Listeners
from tunnelkit.sshtunnel.logs import create_logger
from tunnelkit.sshtunnel.plan import plan_for
from tunnelkit.sshtunnel.proxy import ProxyArgument, check_proxy, open_detour
from tunnelkit.sshtunnel.run import ForwarderRun


class SSHTunnelForwarder(Listeners):
    """Local listeners that lead through one gateway, with the arguments and members of sshtunnel's class.

    It owns one tunnel from `start()` until `stop()` or the program's exit, and can be started again. Its attributes are
    read at each start. Making one connects to nothing, and raises ValueError or AssertionError for a bad argument.
    """

    skip_tunnel_checkup = True
    """If false, `start()` runs `check_tunnels()`, and fails if no target can be reached."""
    daemon_forward_servers = True
    """If false, the program does not exit before `stop()`, and `stop()` waits for open connections."""
    daemon_transport = True
    """If false, the program does not exit before `stop()`."""

    def __init__(
        self,
        ssh_address_or_host: HostPort | str | None = None,
        ssh_config_file: FilePath | None = USUAL_CONFIG,
        ssh_host_key: Key | KeyObject | str | None = None,
        ssh_password: str | bytes | None = None,
        ssh_pkey: Key | KeyObject | FilePath | None = None,
        ssh_private_key_password: str | bytes | None = None,
        ssh_proxy: ProxyArgument | None = None,
        ssh_proxy_enabled: bool = True,
        ssh_username: str | None = None,
        local_bind_address: LocalAddress | None = None,
        local_bind_addresses: Sequence[LocalAddress] | None = None,
        logger: logging.Logger | None = None,
        mute_exceptions: bool = False,
        remote_bind_address: HostPort | None = None,
        remote_bind_addresses: Sequence[HostPort] | None = None,
        set_keepalive: float | None = 5.0,
        threaded: bool = True,
        compression: bool | None = None,
        allow_agent: bool = True,
        host_pkey_directories: Sequence[FilePath] | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(logger or create_logger())
        gateway = take_deprecated(kwargs, "ssh_address", "ssh_address_or_host", ssh_address_or_host)
        gateway = take_deprecated(kwargs, "ssh_host", "ssh_address_or_host", gateway)
        ssh_pkey = take_deprecated(kwargs, "ssh_private_key", "ssh_pkey", ssh_pkey)
        # As in sshtunnel, this argument can overrule mute_exceptions but cannot mute.
        insists = take_deprecated(kwargs, "raise_exception_if_any_forwarder_have_a_problem", "mute_exceptions", False)
        self._is_muted = mute_exceptions and not insists

        self.ssh_host, port = split_gateway(gateway, kwargs)
        refuse_unknown(kwargs)
        self._wanted = addresses.pair_up(
            one_or_many("local_bind_address", local_bind_address, local_bind_addresses),
            one_or_many("remote_bind_address", remote_bind_address, remote_bind_addresses),
        )
        # threaded=False serves one client at a time on each listener. tunnelkit's limit covers all listeners together,
        # so it can stand in for that only if there is a single one.
        max_connections = 1 if not threaded and len(self._wanted) == 1 else None
        self._given: dict[str, Any] = {"port": port, "user": ssh_username or None, "max_connections": max_connections}
        """Settings for the tunnel as they were given. A port or user of None leaves the choice to ssh_config."""
        if not threaded and max_connections is None:
            warnings.warn("threaded=False has no effect with several tunnels.", RuntimeWarning, stacklevel=2)

        self._credentials = Credentials(
            pkey=ssh_pkey,
            passphrase=ssh_private_key_password,
            password=ssh_password,
            allow_agent=allow_agent,
            folders=host_pkey_directories,
            config_file=ssh_config_file,
            logger=self.logger,
        )
        self.ssh_password = ssh_password
        self.ssh_pkeys = list(self._credentials.keys)
        self.ssh_host_key = ssh_host_key
        keys.pin(ssh_host_key)  # This refuses a bad value now, as sshtunnel does.
        self.ssh_proxy = ssh_proxy if ssh_proxy_enabled else None
        check_proxy(self.ssh_proxy)
        self.set_keepalive = set_keepalive
        self.compression = compression
        self.is_alive = False
        """Whether the forwarder is started."""

    def __repr__(self) -> str:
        gateway = addresses.address_to_str((self.ssh_host, self.ssh_port))
        tunnels = ", ".join(map(str, self._listening() or self._wanted))
        return f"<{type(self).__name__} via {gateway}, {'started' if self.is_alive else 'stopped'}: {tunnels}>"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.stop(force=True)
        except HandlerSSHTunnelForwarderError:  # It has been logged, and must not hide the block's own error.
            if error is None:
                raise

    @property
    def ssh_port(self) -> int:
        """The port that was given, or else 22. A port in ssh_config is used, but does not show here."""
        return self._given["port"] or SSH_PORT

    @ssh_port.setter
    def ssh_port(self, port: int) -> None:
        self._given["port"] = port

    @property
    def ssh_username(self) -> str:
        """The user that was given, or else the local one. A user in ssh_config is used, but does not show here."""
        return self._given["user"] or getpass.getuser()

    @ssh_username.setter
    def ssh_username(self, user: str) -> None:
        self._given["user"] = user

    def start(self) -> None:
        """Log in and open the tunnels. If the forwarder is started already, this only logs a warning.

        A tunnel that cannot listen is logged, and the others go on. Raises HandlerSSHTunnelForwarderError if none is
        left, and BaseSSHTunnelForwarderError if the login fails. With `mute_exceptions` these are only logged.
        """
        if self._run is not None:
            self.logger.warning("The forwarder is running, so start() has nothing to do.")
            return
        try:
            self._open_tunnels(self._log_in())
        except BaseException as error:
            self._release(force=True, is_quiet=True)
            if not isinstance(error, BaseSSHTunnelForwarderError):
                raise
            self.logger.error("%s", error)
            if not self._is_muted:
                raise

    def stop(self, force: bool = False) -> None:
        """Close the tunnels and the link. It may be called at any time, and again.

        Open connections are cut, unless `daemon_forward_servers` is false and `force` is not given. What a client
        has finished sending is delivered first. If that fails, everything is still closed, and this then raises
        HandlerSSHTunnelForwarderError, or with `mute_exceptions` only logs it.
        """
        self._release(force, self._is_muted)

    def close(self) -> None:
        """Do the same as `stop()`."""
        self.stop()

    def restart(self) -> None:
        """Stop and start. A listener with no fixed port gets a new one."""
        self.stop()
        self.start()

    @staticmethod
    def get_agent_keys(logger: logging.Logger | None = None) -> list[Key]:
        """Return the keys in the user's agent. Each can be given as `ssh_pkey`."""
        found = keys.agent_keys()
        if logger:
            logger.info("The agent has %d keys.", len(found))
        return found

    @staticmethod
    def get_keys(
        logger: logging.Logger | None = None,
        host_pkey_directories: Sequence[FilePath] | None = None,
        allow_agent: bool = False,
    ) -> list[Key]:
        """Return the agent's keys, if allowed, and then the unencrypted keys in the folders."""
        from_agent = keys.agent_keys() if allow_agent else []
        return from_agent + keys.folder_keys(host_pkey_directories, logger)

    @staticmethod
    def read_private_key_file(
        pkey_file: FilePath,
        pkey_password: str | bytes | None = None,
        key_type: type | None = None,
        logger: logging.Logger | None = None,
    ) -> Key | None:
        """Return the key in a file, or None if it is unusable or not of paramiko's `key_type`. Raises OSError."""
        try:
            key = keys.read_key(pkey_file, pkey_password)
        except BadKey as problem:
            if logger:
                logger.error("The key %s %s.", pkey_file, problem)
            return None
        return key if key_type is None or key.is_of(key_type) else None

    def _log_in(self) -> ForwarderRun:
        owned = contextlib.ExitStack()
        try:
            detour = open_detour(self.ssh_proxy, (self.ssh_host, self.ssh_port), owned)
            plan, supplies = plan_for(self, self._credentials, detour, self._given)
            if not (self.daemon_forward_servers and self.daemon_transport):
                stopped = threading.Event()
                threading.Thread(target=stopped.wait, name="tunnelkit-not-daemon", daemon=False).start()
                owned.callback(stopped.set)
            self._run = ForwarderRun(plan, supplies, self.logger, owned.pop_all())
        except (TunnelError, OSError) as error:
            cause = f"{self._credentials.problem} {error}" if isinstance(error, AuthError) else str(error)
            raise BaseSSHTunnelForwarderError(f"No session with the SSH gateway. {cause.strip()}") from error
        finally:
            owned.close()
        atexit.register(self._release, force=True, is_quiet=True)
        return self._run

    def _open_tunnels(self, run: ForwarderRun) -> None:
        problems = []
        for binding in self._wanted:
            try:
                run.listen(binding)
            except (TunnelError, OSError) as error:
                problems.append(f"The tunnel {binding} cannot be opened. {error}")
        if not run.bindings:
            raise HandlerSSHTunnelForwarderError("\n".join(problems))
        for problem in problems:
            self.logger.error("%s", problem)

        self.tunnel_is_up = {binding.local: True for binding in run.bindings}
        if not self.skip_tunnel_checkup:
            self.check_tunnels()
        if not any(self.tunnel_is_up.values()):
            raise HandlerSSHTunnelForwarderError("The gateway cannot reach any of the remote addresses.")
        self.is_alive = True

    def _release(self, force: bool, is_quiet: bool) -> None:
        atexit.unregister(self._release)
        run, self._run = self._run, None
        self.is_alive = False
        self.tunnel_is_up = {}
        try:
            if run is not None:
                run.close(drain=not (force or self.daemon_forward_servers))
        except UndeliveredError as error:
            self.logger.error("%s", error)
            if not is_quiet:
                raise HandlerSSHTunnelForwarderError(str(error)) from error
