"""The values that the fleet adapter returns. fleet's JSON leaves every empty field out; here they are all present."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tunnelkit.fleet.unit_file import Option, unit_text
from tunnelkit.http.rest import UncheckedJSON

State = Literal["inactive", "loaded", "launched"]
"""How far a unit goes: only known to fleet, placed on a machine, or also started there."""


@dataclass(frozen=True)
class Machine:
    """A member of the cluster, with the metadata that units are scheduled by."""

    id: str
    primary_ip: str | None
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Unit:
    """A unit as the cluster holds it: its content, the state that it should be in, and where it has got to."""

    name: str
    desired_state: State
    current_state: State | None
    """The state that the unit has reached. For a global unit it means nothing: see `Fleet.states`."""
    machine_id: str | None
    options: list[Option] = field(repr=False)

    @property
    def text(self) -> str:
        """The unit file as fleet stores it, without comments."""
        return unit_text(self.options)

    @property
    def hash(self) -> str:
        """The hash of the content. A `UnitState` has the same once its machine has this content."""
        return hashlib.sha1(self.text.encode(errors="replace"), usedforsecurity=False).hexdigest()


@dataclass(frozen=True)
class UnitState:
    """What systemd on one machine says of one unit."""

    name: str
    machine_id: str
    hash: str
    load_state: str
    active_state: str
    sub_state: str


@dataclass(frozen=True)
class Applied:
    """What `apply` did, or would do. `updated` means that only the desired state changed."""

    name: str
    action: Literal["created", "replaced", "updated", "unchanged"]
    state: State
    diff: str = field(repr=False)
    """A unified diff of the content. It is empty if the content is the same."""


def machine_from_json(item: UncheckedJSON) -> Machine:
    """Return the machine that an item of `/machines` describes."""
    return Machine(id=item["id"], primary_ip=item.get("primaryIP"), metadata=item.get("metadata") or {})


def unit_from_json(item: UncheckedJSON) -> Unit:
    """Return the unit that an item of `/units` describes."""
    return Unit(
        name=item["name"],
        desired_state=item.get("desiredState", "inactive"),
        current_state=item.get("currentState"),
        machine_id=item.get("machineID"),
        options=[_option_from_json(option) for option in item.get("options") or ()],
    )


def unit_state_from_json(item: UncheckedJSON) -> UnitState:
    """Return the state that an item of `/state` describes."""
    return UnitState(
        name=item["name"],
        machine_id=item.get("machineID", ""),
        hash=item.get("hash", ""),
        load_state=item.get("systemdLoadState", ""),
        active_state=item.get("systemdActiveState", ""),
        sub_state=item.get("systemdSubState", ""),
    )


def _option_from_json(item: UncheckedJSON) -> Option:
    return Option(section=item.get("section", ""), name=item.get("name", ""), value=item.get("value", ""))
