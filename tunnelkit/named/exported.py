"""Refusing to start an entry from the variables that `tunnelkit env` or `run` has set for that same entry.

Such a variable says how to get into the tunnel. Read as the tunnel's destination, it would mean the same port on the
gateway. While the tunnel runs, `variables_for` in match.py puts the earlier value back; afterwards that value is lost.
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
    """Raise SettingsError if variables that point into an entry's tunnel have changed where its `plan` leads.

    `make` gives the plan that other variables would result in.
    """
    places = _places(plan)
    suspects = [name for name, value in plan.variables.items() if value and value in places]
    if not (names := [name for name in suspects if _points_into(plan, name)]):
        return
    with contextlib.suppress(SettingsError):  # The entry may have no default for them.
        if _places(make({name: value for name, value in os.environ.items() if name not in names})) == places:
            return
    raise SettingsError(
        f"The tunnel {plan.entry} would lead to its own address, because of {' and '.join(names)}, "
        "as after `tunnelkit env`. Unset that, or set it to the address that the gateway should reach."
    )


def _places(plan: Plan) -> str:
    """Return a text that has every address which the plan connects to."""
    agent = plan.settings.consul_addr or plan.consul_place.get("CONSUL_HTTP_ADDR", "127.0.0.1:8500")
    targets = [str(spec.target) for spec in plan.forwards]
    return str([plan.gateways, plan.settings.jump, targets, plan.follows_consul and agent])


def _points_into(plan: Plan, name: str) -> bool:
    """Tell whether a variable has a port that the entry remembers, or what the entry's `env` table has given it."""
    value = plan.variables[name]
    with contextlib.suppress(SettingsError):  # Whoever needs the record or the table reports what is wrong with it.
        if plan.file and plan.entry:
            ports = StateFiles(Identity.of(plan.entry, plan.file)).read().ports.values()
            if any(re.search(rf"(^|:){port}\b", value) for port in ports):
                return True
            if any(key.startswith("TUNNEL_") for key in os.environ):  # A host, or a fixed port, says nothing by itself.
                fields = _PLACEHOLDER.findall(read_env(plan.file, plan.entry).get(name, ""))
                given = [os.environ.get(f"TUNNEL_{forward}_{field or 'address'}".upper()) for forward, field in fields]
                return any(each and each in value for each in given)
    return False
