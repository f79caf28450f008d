"""The members with which a program asks a forwarder where it listens, and whether its tunnels work."""

import logging
from typing import TypeVar

from tunnelkit.sshtunnel.addresses import BindAddress, Binding, HostPort, check_address
from tunnelkit.sshtunnel.errors import BaseSSHTunnelForwarderError
from tunnelkit.sshtunnel.run import ForwarderRun

T = TypeVar("T")


class Listeners:
    """The base class of SSHTunnelForwarder, with its members that only report. The subclass sets `_run` when it starts.

    The `local_bind_*` members raise BaseSSHTunnelForwarderError unless the forwarder is started. They keep working
    while it reconnects, because the listeners do.
    """

    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger
        self.tunnel_is_up: dict[BindAddress, bool] = {}
        """By local address, the result of the latest check. A tunnel that was never checked counts as up."""
        self._run: ForwarderRun | None = None

    @property
    def is_active(self) -> bool:
        """Whether the link to the gateway is up at this moment."""
        run = self._run
        return run is not None and run.is_connected

    @property
    def local_bind_addresses(self) -> list[BindAddress]:
        """The address of each listener, with its real port."""
        if self._run is None:
            raise BaseSSHTunnelForwarderError("The forwarder is not started, so nothing listens. Call start().")
        return [binding.local for binding in self._listening()]

    @property
    def local_bind_hosts(self) -> list[str]:
        """The host of each listener that is not a unix socket."""
        return [address[0] for address in self.local_bind_addresses if isinstance(address, tuple)]

    @property
    def local_bind_ports(self) -> list[int]:
        """The port of each listener that is not a unix socket."""
        return [address[1] for address in self.local_bind_addresses if isinstance(address, tuple)]

    @property
    def local_bind_address(self) -> BindAddress:
        """The address of the only listener. Raises BaseSSHTunnelForwarderError if there are several."""
        return self._only(self.local_bind_addresses, "local_bind_addresses")

    @property
    def local_bind_host(self) -> str:
        """The host of the only listener. Raises BaseSSHTunnelForwarderError for several, or for a unix socket."""
        return self._only(self.local_bind_hosts, "local_bind_hosts")

    @property
    def local_bind_port(self) -> int:
        """The port of the only listener. Raises BaseSSHTunnelForwarderError for several, or for a unix socket."""
        return self._only(self.local_bind_ports, "local_bind_ports")

    @property
    def tunnel_bindings(self) -> dict[HostPort, BindAddress]:
        """The local address for each remote one, of the tunnels that are up."""
        return {each.remote: each.local for each in self._listening() if self.tunnel_is_up.get(each.local)}

    def check_tunnels(self) -> None:
        """Connect once through each tunnel, and put the results in `tunnel_is_up`."""
        run = self._run
        if run is not None:
            for binding in run.bindings:
                self.tunnel_is_up[binding.local] = run.probe(binding)

    def local_is_up(self, target: BindAddress) -> bool:
        """Check the tunnels, and report on the one at this local address. As in sshtunnel, an unknown one is up."""
        try:
            check_address(target)
        except ValueError as problem:
            self.logger.warning("%s", problem)
            return False
        self.check_tunnels()
        return self.tunnel_is_up.get(target, True)

    def _listening(self) -> list[Binding]:
        run = self._run
        return run.bindings if run else []

    def _only(self, values: list[T], plural: str) -> T:
        if len(self._listening()) > 1:
            raise BaseSSHTunnelForwarderError(f"This forwarder has several tunnels. Use {plural}.")
        if not values:
            raise BaseSSHTunnelForwarderError("The tunnel listens on a unix socket. Use local_bind_address.")
        return values[0]
