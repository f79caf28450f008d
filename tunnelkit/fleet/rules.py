"""fleet's rules for the names, states and options of units. This module does no I/O.

They are checked before a unit is sent, because fleet's own checks have holes: a wrong state corrupts a unit for good,
and a replacement is not validated at all.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from tunnelkit.errors import SettingsError
from tunnelkit.fleet.unit_file import Option

STATES = ("inactive", "loaded", "launched")
"""The states that a unit can be asked to be in."""
TEMPLATE_TYPES = ("service", "socket", "target", "timer", "path")
"""The suffixes that a template or an instance, whose name has an @, may have."""
TYPES = (*TEMPLATE_TYPES, "automount", "busname", "device", "mount", "scope", "slice", "snapshot", "swap")
"""The suffixes that any other unit's name may have."""

MAX_NAME = 256
"""fleet's own limit on a unit's name."""

_TRUE = ("true", "yes", "1", "on", "t")

_EXCLUSIVE = {
    "MachineID": ("MachineOf", "Conflicts", "Global", "Replaces"),
    "Global": ("MachineOf", "Replaces"),
    "Conflicts": ("Replaces",),
}
"""Each option of [X-Fleet], with those that cannot go with it."""

_OLD_NAMES = {
    "X-ConditionMachineID": "MachineID",
    "X-ConditionMachineBootID": "MachineID",
    "X-ConditionMachineOf": "MachineOf",
    "X-Conflicts": "Conflicts",
}
"""Deprecated names that fleet still reads, each with the option whose rules it follows."""


def check_name(name: str) -> str:
    """Return the name if fleet would take it. Otherwise raise SettingsError."""
    text = name if isinstance(name, str) else ""
    stem, dot, suffix = text.rpartition(".")
    types = TEMPLATE_TYPES if "@" in stem else TYPES
    if not dot or suffix not in types:
        problem = f"it must end in one of .{', .'.join(types)}"
    elif not re.fullmatch(r"(?!@)[A-Za-z0-9:_.\\@-]+", stem):
        problem = "use only letters, digits and : - _ . \\ @, and do not start with @"
    elif len(name) > MAX_NAME:
        problem = f"it is longer than {MAX_NAME} characters"
    else:
        return name
    raise SettingsError(f"Bad unit name {str(name)[:80]!r}: {problem}.")


def is_template(name: str) -> bool:
    """Whether the name is like www@.service, with nothing between its first @ and its suffix."""
    stem = name.rpartition(".")[0]
    _, at, instance = stem.partition("@")
    return bool(at) and not instance


def template_of(name: str) -> str | None:
    """Return the name of the template behind an instance such as www@1.service, or None for any other unit."""
    if "@" not in name or is_template(name):
        return None
    return f"{name.partition('@')[0]}@.{name.rpartition('.')[2]}"


def check_state(name: str, state: str) -> None:
    """Raise SettingsError unless this is a state that a unit of this name can be in."""
    if state not in STATES:
        raise SettingsError(f"Bad state {str(state)[:80]!r}: a unit is inactive, loaded or launched.")
    if is_template(name) and state != "inactive":
        raise SettingsError(f"{name} is a template, so cannot be {state}. Use an instance: {name.replace('@', '@1')}.")


def is_global(options: Iterable[Option]) -> bool:
    """Whether the unit runs on every machine."""
    return _last_value(options, "X-Fleet", "Global") in _TRUE


def may_rest_inactive(options: list[Option]) -> bool:
    """Whether it is normal for systemd to call the unit inactive after starting it.

    That is so of a oneshot that has run, and of a unit whose condition does not hold on that machine.
    """
    if any(name.startswith(("Condition", "ExecCondition")) and value for _, name, value in options):
        return True
    remains = _last_value(options, "Service", "RemainAfterExit") in _TRUE
    return _last_value(options, "Service", "Type") == "oneshot" and not remains


def check_options(name: str, options: list[Option]) -> None:
    """Raise SettingsError if the options in [X-Fleet] contradict each other."""
    given, spelt = _requirements(options)
    for key, others in _EXCLUSIVE.items():
        for other in others:
            if key in given and other in given:
                raise SettingsError(f"In [X-Fleet] of {name}, {spelt[key]} cannot go with {spelt[other]}. Remove one.")
    for key in ("Conflicts", "Replaces"):
        for peer in given.get("MachineOf", ()):
            if any(fnmatchcase(peer, pattern) for pattern in given.get(key, ())):
                raise SettingsError(
                    f"In [X-Fleet] of {name}, {spelt[key]} rules out {spelt['MachineOf']}={peer}. Change one."
                )


def _requirements(options: list[Option]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Return the words of each option in [X-Fleet], and how the file spells its name, both by its current name.

    An empty option is left out, as is a Global that is false, because they ask for nothing.
    """
    requirements: dict[str, list[str]] = {}
    spellings = {}
    for section, name, value in options:
        if section == "X-Fleet" and value:
            key = _OLD_NAMES.get(name, name)
            requirements.setdefault(key, []).extend(word.strip('"') for word in value.split())
            spellings[key] = name
    if not is_global(options):
        requirements.pop("Global", None)
    return requirements, spellings


def _last_value(options: Iterable[Option], section: str, name: str) -> str:
    """Return an option's last value in lower case, or the empty string if it has none."""
    values = ["", *(option.value for option in options if (option.section, option.name) == (section, name))]
    return values[-1].strip('"').lower()
