"""Refusing to start an entry of tunnelkit.toml from the variables that `tunnelkit env` or `run` has set for that entry.

Suppose that an entry takes its target from $DB_ADDR, and its `env` table sets DB_ADDR to the forward's local address.
Starting the entry again in that environment would forward to 127.0.0.1 on the gateway, and not to the database. While
the tunnel runs, `variables_for` in match.py puts the original value back. Once the tunnel has ended that value is lost,
so the start has to be refused.
"""

import contextlib
import os
import re
from collections.abc import Callable, Mapping

from tunnelkit.config.file import read_env
from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError
from tunnelkit.named.state import Identity, StateFiles

_PLACEHOLDER = re.compile(r"\{(\w+)\.(host|port)?")


def check_not_exported(plan: Plan, make: Callable[[Mapping[str, str]], Plan]) -> None:
    """Raise SettingsError if variables that hold the tunnel's own local addresses have changed where `plan` leads.

    `make` builds the same plan from a given environment. It is used to see where the plan leads without them.
    """
    places = _places(plan)
    suspects = [name for name, value in plan.variables.items() if value and value in places]
    if not (names := [name for name in suspects if _points_into(plan, name)]):
        return
    # Without these variables the entry may be invalid, which also shows that it depends on them.
    with contextlib.suppress(SettingsError):
        if _places(make({name: value for name, value in os.environ.items() if name not in names})) == places:
            return
    raise SettingsError(
        f"The tunnel {plan.entry} would lead to its own address, because of {' and '.join(names)}, "
        "as after `tunnelkit env`. Unset that, or set it to the address that the gateway should reach."
    )


def _places(plan: Plan) -> str:
    """Return one string with every address that the plan connects to, for searching and comparing."""
    agent = plan.settings.consul_addr or plan.consul_place.get("CONSUL_HTTP_ADDR", "127.0.0.1:8500")
    targets = [str(spec.target) for spec in plan.forwards]
    return str([plan.gateways, plan.settings.jump, targets, plan.follows_consul and agent])


def _points_into(plan: Plan, name: str) -> bool:
    """Return whether the variable `name` seems to hold a local address of the entry's own tunnel.

    It does if it has a port that the tunnel remembers, or a value that the entry's `env` table would have put in it.
    """
    value = plan.variables[name]
    # A bad record or `env` table is reported by the code that needs it, and not by this check.
    with contextlib.suppress(SettingsError):
        if plan.file and plan.entry:
            ports = StateFiles(Identity.of(plan.entry, plan.file)).read().ports.values()
            if any(re.search(rf"(^|:){port}\b", value) for port in ports):
                return True
            # A host or a fixed port could be a coincidence, so it counts only if a TUNNEL_* variable has it too.
            if any(key.startswith("TUNNEL_") for key in os.environ):
                fields = _PLACEHOLDER.findall(read_env(plan.file, plan.entry).get(name, ""))
                given = [os.environ.get(f"TUNNEL_{forward}_{field or 'address'}".upper()) for forward, field in fields]
                return any(each and each in value for each in given)
    return False
