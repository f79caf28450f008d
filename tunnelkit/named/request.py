"""What a command asks for, and the plan and the identity that follow from it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from tunnelkit.config.plan import Plan
from tunnelkit.config.project import DEFAULT_FILE, find_file
from tunnelkit.config.sources import make_plan
from tunnelkit.engine.destination import with_destination
from tunnelkit.errors import SettingsError
from tunnelkit.model.names import check_tunnel_name
from tunnelkit.model.status import Status
from tunnelkit.named.exported import check_not_exported
from tunnelkit.named.identity import identify
from tunnelkit.named.match import TARGETS, Match, matches, variables_for, with_start_arguments
from tunnelkit.named.state import Identity, is_running
from tunnelkit.runtime.threads import in_thread
from tunnelkit.ssh.chain import plan_chains


class Need(Enum):
    """What a command needs of a tunnel."""

    LINK = auto()
    """Only an SSH connection to the gateway. The command borrows a running tunnel, or logs in with no listener."""
    PORTS = auto()
    """Forwards that are ready. The command borrows a running tunnel, or opens one on the ports its name remembers."""
    RUNNING = auto()
    """The forwards of a tunnel that is already running. The command never logs in."""


@dataclass(frozen=True, repr=False)
class Request:
    """The tunnel that a command wants, as its user gave it. Making a Request reads nothing, and so cannot fail."""

    gateway: str | Sequence[str] | None
    """An address, several addresses, or `@NAME`. None means whichever tunnel is running under `name`."""
    targets: Sequence[str] = ()
    flags: Mapping[str, object] = field(default_factory=dict)
    """The settings that were given as flags or arguments."""
    file: str | None = None
    """What `-f` gave."""
    name: str | None = None
    """What `--name` gave."""
    origin: Callable[[str], str] = "the argument {}".format
    """Given the name of one of the `flags`, returns how the user spelt it, for messages."""
    prepared: Plan | None = None
    """A plan that the command has built itself. If set, it is used in place of the gateway, targets and flags."""
    asks_consul: bool = False
    """Whether the command will connect to a `consul://` target that is not one of the forwards."""
    own_settings: Collection[str] = ()
    """The settings that the command applies by itself. They are not compared with a running tunnel's."""
    for_login: Callable[[Plan], Plan] = lambda plan: plan
    """A function that `acquire` applies to the plan just before a login. It is not called for a borrowed tunnel."""

    @property
    def reference(self) -> str | None:
        """The name of the tunnel that the request refers to, as with `@NAME`.

        It is None if the request gives a gateway's address, or starts `@NAME` under another `name`.
        """
        if self.gateway is None or (isinstance(self.gateway, str) and self.gateway.startswith("@")):
            referred = self.gateway[1:] if self.gateway else self.name
            return referred if self.name in (None, referred) else None
        return None

    @property
    def additions(self) -> list[str]:
        """The names of the flags given on top of a `reference`, plus TARGETS if the request has targets.

        The list is empty if the request has no reference.
        """
        return [*self.flags, *([TARGETS] if self.targets else [])] if self.reference else []

    def locate(self, *, is_looking: bool = True) -> tuple["Request", Identity | None]:
        """Work out which named tunnel the request means, and return the request and that tunnel's identity.

        The identity is None if the tunnel has no name. If no tunnelkit.toml is found here, the returned request has the
        `file` of the tunnel's project. `is_looking` is as for `identify`. Raises SettingsError as `identify` does, and
        if the request would start a different tunnel under the name of a project's tunnel.
        """
        if self.reference is not None:
            identity = identify(self.reference, self.file, is_looking=is_looking)
            return (self if find_file(self.file) else replace(self, file=identity.project)), identity
        if self.name is None:
            return self, None
        identity = identify(check_tunnel_name(self.name), self.file, is_looking=False)
        if identity.project is not None:
            raise SettingsError(
                f"The name {self.name} belongs to the tunnel of {identity.project}. "
                f"Write @{self.name} for that tunnel, or choose another name for this one."
            )
        return self, identity

    def plan(self, environ: Mapping[str, str] | None = None) -> Plan:
        """Return the plan for starting the tunnel, by default with this process's variables. Raises SettingsError."""
        if environ is None:
            plan = self.plan(os.environ)
            # A running tunnel needs no such check: `compare` replaces variables that point into it with the values that
            # it started with.
            if not self.prepared and plan.entry and not is_running(Identity.of(plan.name or "", plan.project)):
                check_not_exported(plan, self.plan)
            return plan
        gateway = self.gateway or f"@{self.name}"
        if self.reference is not None and find_file(self.file) is None:
            raise SettingsError(
                f"The tunnel {self.reference} is not running, and there is no {DEFAULT_FILE} here to open it from. "
                "Give a gateway and targets, or name the file with -f (`file` in Python)."
            )
        # If the request has both an address and a name, the file serves only to check in `locate` that the name is not
        # a project's. No settings are read from it.
        file = self.file if self.name is None or gateway[0] == "@" else None
        plan = self.prepared or make_plan(
            gateway, self.targets, self.flags, file=file, origin=self.origin, environ=environ
        )
        return replace(plan, name=self.name or plan.name)

    async def compare(self, running: Plan, status: Status, *, uses_ports: bool) -> tuple[Match, Plan, Plan]:
        """Compare the request with the plan and the status of the tunnel that runs under its name.

        Return the differences, the request's plan as it was compared, and the plan to use if the command logs in
        separately. The two plans differ for an entry of tunnelkit.toml, where only the first includes the arguments
        that the running tunnel was started with. Raises SettingsError.
        """
        environ = variables_for(running, status.forwards, os.environ)
        if self.reference is None:
            own = wanted = await resolved(self.plan())
        elif self.gateway is not None and running.project is not None:
            own = self.plan(environ)
            wanted = await resolved(with_start_arguments(own, running))
        else:  # There is no entry to compare with, so only what the command adds can differ.
            given = make_plan(running.gateways, self.targets, self.flags, origin=self.origin, environ=environ)
            typed = [spec for spec in given.forwards if spec.name in given.typed]
            forwards = (*(spec for spec in running.forwards if spec.name not in given.typed), *typed)
            variables = running.variables if self.gateway is None else given.variables
            added = [*self.flags, *(name for name in self.own_settings if name in given.origins)]
            as_started = replace(running, forwards=forwards, variables=variables, added=(), removed=())
            own = wanted = as_started.taking(added, given)
        running = running.taking(self.own_settings, wanted)
        match = matches(running, wanted, flags=self.additions, uses_ports=uses_ports, asks_consul=self.asks_consul)
        return match, wanted, own


async def resolved(plan: Plan) -> Plan:
    """Return the plan with its `resolved` digests, having read ssh_config for them. Raises SettingsError."""
    return plan if plan.resolved else with_destination(plan, await in_thread(plan_chains, plan))
