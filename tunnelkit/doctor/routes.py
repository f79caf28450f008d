"""The steps of `doctor` for routes: whether this machine can route a command, and where a name or an address leads."""

import contextlib
import sys
from collections.abc import Sequence

from tunnelkit.config.settings import TunnelSettings
from tunnelkit.doctor.forwards import ForwardChecks
from tunnelkit.errors import TargetError, TunnelError
from tunnelkit.forward.lookup import locate
from tunnelkit.model.addresses import Endpoint, host_and_port
from tunnelkit.model.routes import routes_of
from tunnelkit.model.secrets import public_environ
from tunnelkit.run.routing.launcher import RoutedProcess

_TRIAL_PORT = 443
"""The port to try for a host that is given without one. A refused connection passes too, as the host has answered."""


def sort_arguments(arguments: Sequence[str], settings: TunnelSettings) -> tuple[list[Endpoint], list[str]]:
    """Split `doctor`'s arguments into hosts to check against the routes, and forwards.

    If the settings have no route, every argument is a forward.
    """
    hosts = {text: host for text in arguments if settings.route and (host := host_and_port(text))}
    return list(hosts.values()), [text for text in arguments if text not in hosts]


class RouteChecks(ForwardChecks):
    """Adds the checks of routes to those of forwards."""

    async def examine_routes(self, settings: TunnelSettings, hosts: Sequence[Endpoint]) -> None:
        """Check that this machine can route a command, if the settings have routes, and then where each host leads.

        The first check runs a command that does nothing. A host's port is 0 if the user gave none.
        """
        if settings.route:
            try:
                with contextlib.closing(RoutedProcess(settings).through(self._tunnel)) as process:
                    await process.start([sys.executable, "-IS", "-c", ""], public_environ())
                    await process.wait()
            except TunnelError as error:
                self._failed("routing", error)
            else:
                self._passed("routing", f"this machine can route {', '.join(settings.route)} for a command")
        for host in hosts:
            await self._examine_host(host, settings)

    async def _examine_host(self, target: Endpoint, settings: TunnelSettings) -> None:
        host = target.host
        routes = routes_of(settings.route)
        try:
            is_routed, found = await locate(host, routes, settings.dns, self._tunnel.connect, settings.target_timeout)
        except TunnelError as error:
            if routes.covers(host):
                self._passed("route", f"{host} is routed")
                return self._failed("target", error)
            is_routed = False
        if not is_routed:
            detail = f"{host} is not routed, so a command reaches it from this machine"
            self._passed("route", detail + "; it is tried from the gateway, as for a forward" * bool(target.port))
            return await self._reach(target) if target.port else None
        self._passed("route", f"{host} is routed" + f", at {found[0]}" * (found[0] != host))
        if target.port:
            return await self._reach(Endpoint(found[0], target.port))
        try:
            await self._tunnel.probe(Endpoint(found[0], _TRIAL_PORT))
        except TunnelError as error:
            if not isinstance(error, TargetError) or error.reason != "refused":
                error.args = (f"{error} To try another port, write {host}:PORT.",)
                return self._failed("target", error)
        self._passed("target", f"{host} answers; to check a service there, give its port")
