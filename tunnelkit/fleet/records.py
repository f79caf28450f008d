"""What fleet reports. It leaves every empty field out; here they are all present."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tunnelkit.fleet.unit_file import Option, unit_text

State = Literal["inactive", "loaded", "launched"]


@dataclass(frozen=True)
class Machine:
    id: str
    primary_ip: str | None
    metadata: Mapping[str, str]

    @classmethod
    def _from_json(cls, item: Mapping[str, Any]) -> Self:
        return cls(item["id"], item.get("primaryIP"), item.get("metadata") or {})


@dataclass(frozen=True)
class Unit:
    name: str
    desired_state: State
    current_state: State | None
    """It means nothing for a global unit: see `Fleet.states`."""
    machine_id: str | None
    options: list[Option] = field(repr=False)

    @property
    def text(self) -> str:
        """The unit file as fleet stores it, without comments."""
        return unit_text(self.options)

    @property
    def hash(self) -> str:
        """The `hash` of a UnitState once its machine has this content."""
        return hashlib.sha1(self.text.encode(errors="replace"), usedforsecurity=False).hexdigest()

    @classmethod
    def _from_json(cls, item: Mapping[str, Any]) -> Self:
        options = [Option(*(each.get(key, "") for key in Option._fields)) for each in item.get("options") or ()]
        desired = item.get("desiredState", "inactive")
        return cls(item["name"], desired, item.get("currentState"), item.get("machineID"), options)


@dataclass(frozen=True)
class UnitState:
    """What systemd on one machine says of one unit."""

    name: str
    machine_id: str
    hash: str
    load_state: str
    active_state: str
    sub_state: str

    @classmethod
    def _from_json(cls, item: Mapping[str, Any]) -> Self:
        keys = ("machineID", "hash", "systemdLoadState", "systemdActiveState", "systemdSubState")
        return cls(item["name"], *(item.get(key, "") for key in keys))


@dataclass(frozen=True)
class Applied:
    """What `apply` did, or would do. `updated` means that only the desired state changed."""

    name: str
    action: Literal["created", "replaced", "updated", "unchanged"]
    state: State
    diff: str = field(repr=False)
    """A unified diff of the content, or nothing."""
