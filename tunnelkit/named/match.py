"""Whether a running tunnel is the one that a command wants. Nothing here does I/O.

Each setting declares what it decides (see `Decides`): the destination, access to the ports, the login, or only tuning.
That declaration alone says what follows from a difference in the setting. An entry is a tunnel's table in
tunnelkit.toml.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from tunnelkit.config.layers import Source
from tunnelkit.config.plan import Plan
from tunnelkit.config.setting import Decides
from tunnelkit.config.settings import SETTINGS
from tunnelkit.model.addresses import ForwardKind, ForwardSpec
from tunnelkit.model.status import ForwardStatus

TARGETS = "targets"
"""The name under which a difference in local forwards is reported."""


@dataclass(frozen=True)
class Match:
    """The names of whatever differs between a running tunnel and a command's plan, grouped by consequence."""

    conflicts: list[str]
    """Differences in where the tunnel leads, or who may use its ports, that the command's own flags did not ask for."""
    own_login: list[str]
    """Differences that make the command log in separately: in login settings, or ones that its own flags asked for."""
    tuning: list[str]
    """Differences that do not keep the tunnel from being used. The running tunnel's values apply."""

    @property
    def obstacles(self) -> list[str]:
        """Every difference that keeps the tunnel from being used. The tunnel matches if this is empty."""
        return self.conflicts + self.own_login


def matches(running: Plan, wanted: Plan, *, flags: Collection[str], uses_ports: bool, asks_consul: bool) -> Match:
    """Compare the plan of a running tunnel with the plan that a command wants, and return the differences.

    `flags` names the settings that the command gave on top of `@NAME`, and includes TARGETS if it gave targets.
    Settings that decide access to the ports count only if the command `uses_ports`. Consul's variables count if the
    wanted plan has a `consul://` forward, or if the command `asks_consul` for a target of its own.
    """
    differences = _differences(running, wanted, asks_consul or wanted.follows_consul)
    blocking = (Decides.DESTINATION, Decides.ACCESS) if uses_ports else (Decides.DESTINATION,)
    conflicts = [name for name, decides in differences.items() if decides in blocking and name not in flags]
    own_login = [name for name, decides in differences.items() if decides in (*blocking, Decides.LOGIN)]
    return Match(
        conflicts=conflicts,
        own_login=[name for name in own_login if name not in conflicts],
        tuning=[name for name, decides in differences.items() if decides is Decides.TUNING],
    )


def with_start_arguments(entry: Plan, running: Plan) -> Plan:
    """Return an entry's plan with the flags, targets and TUNNELKIT_* variables that its tunnel was started with.

    Each such setting is carried over from `running`, unless `entry` has it from a source of the same or higher
    precedence. Each such target is carried over unless `entry` has a forward of the same name.
    """

    def still_wins(name: str, source: Source) -> bool:
        is_in_file = source in (Source.ENTRY, Source.DEFAULTS)
        return not is_in_file and (name not in entry.origins or source.beats(entry.origins[name].source))

    names = [name for name, origin in running.origins.items() if still_wins(name, origin.source)]
    taken = [spec.name for spec in entry.forwards]
    typed = [spec for spec in running.forwards if spec.name in running.typed and spec.name not in taken]
    plan = replace(entry, forwards=(*entry.forwards, *typed), typed=(*entry.typed, *(spec.name for spec in typed)))
    return plan.taking(names, running)


def variables_for(running: Plan, forwards: Sequence[ForwardStatus], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment in which to read a running tunnel's entry again: `environ`, with two exceptions.

    A variable that is unset or empty in `environ` keeps the value that the tunnel started with. So does a variable that
    points at one of the tunnel's own `forwards`, as after `tunnelkit env`: that value says how to get into the tunnel,
    and not where the tunnel should lead.
    """

    def points_at(forward: ForwardStatus, value: str) -> bool:
        if forward.port is None:
            return forward.address in value
        # A bare host or port could be a coincidence, so it counts only if `tunnelkit env` has set this forward's
        # TUNNEL_<NAME>_PORT too.
        if value in (forward.host, str(forward.port)):
            return environ.get(f"TUNNEL_{forward.name}_PORT".upper()) == str(forward.port)
        hosts = rf"{re.escape(forward.host or '')}|localhost|127\.0\.0\.1|::1"
        return bool(re.search(rf"(?<![\w.-])(?:{hosts})\]?:{forward.port}(?!\d)", value))

    here = [forward for forward in forwards if forward.kind != "reverse"]
    kept = {name: value for name, value in environ.items() if not any(points_at(each, value) for each in here)}
    return {**running.variables, **{name: value for name, value in kept.items() if value}}


def _differences(running: Plan, wanted: Plan, asks_consul: bool) -> dict[str, Decides]:
    parts = {
        "gateway": running.gateways != wanted.gateways,
        "file": (running.file, running.entry) != (wanted.file, wanted.entry),
        "ssh's arguments": running.as_ssh != wanted.as_ssh,
        TARGETS: _forwards(running, "local") != _forwards(wanted, "local"),
        **dict.fromkeys(running.other_consul_place(wanted) if asks_consul else (), True),
    }
    found = {name: Decides.DESTINATION for name, differs in parts.items() if differs}
    found |= {name: each.decides for name, each in SETTINGS.items() if _value(running, name) != _value(wanted, name)}
    # The `resolved` digests also change with the gateway, the targets and several settings. So ssh_config is blamed for
    # a change in them only if no other difference explains it.
    is_explained = Decides.DESTINATION in found.values()
    if running.resolved and wanted.resolved and running.resolved != wanted.resolved and not is_explained:
        found["what ssh_config gives"] = Decides.DESTINATION
    return found


def _value(plan: Plan, setting: str) -> object:
    """Return a setting's value for comparison. For `reverse` and `socks` that is their forwards, as spellings vary."""
    return _forwards(plan, setting) if setting in get_args(ForwardKind) else getattr(plan.settings, setting)


def _forwards(plan: Plan, kind: str) -> set[ForwardSpec]:
    return {spec for spec in plan.forwards if spec.kind == kind}
