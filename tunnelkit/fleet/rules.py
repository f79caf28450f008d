"""What is checked before a unit is sent. No I/O.

fleet cannot be left to it: a wrong state corrupts a unit for good, and a replacement is not validated at all.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from tunnelkit.errors import SettingsError
from tunnelkit.fleet.unit_file import Option

STATES = ("inactive", "loaded", "launched")
TEMPLATE_TYPES = ("service", "socket", "target", "timer", "path")
TYPES = (*TEMPLATE_TYPES, "automount", "busname", "device", "mount", "scope", "slice", "snapshot", "swap")

MAX_NAME = 256
"""fleet's own limit on a unit's name."""

_SHOWN = 80
"""Characters of a bad name or state that a message quotes, which is enough to recognise it."""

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
"""fleet still reads these, and holds them to the rules of the options that replaced them."""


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
    raise SettingsError(f"Bad unit name {str(name)[:_SHOWN]!r}: {problem}.")


def is_template(name: str) -> bool:
    """Whether the name is like www@.service, with nothing between its first @ and its suffix."""
    stem = name.rpartition(".")[0]
    _, at, instance = stem.partition("@")
    return bool(at) and not instance


def template_of(name: str) -> str | None:
    """The template's name, if this is an instance such as www@1.service."""
    if "@" not in name or is_template(name):
        return None
    return f"{name.partition('@')[0]}@.{name.rpartition('.')[2]}"


def check_state(name: str, state: str) -> None:
    """Raise SettingsError unless this is a state that a unit of this name can be in."""
    if state not in STATES:
        raise SettingsError(f"Bad state {str(state)[:_SHOWN]!r}: a unit is inactive, loaded or launched.")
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
    """The words of each option in [X-Fleet], and the name that the file has for it, both by its present name.

    An empty option asks for nothing, nor does a Global that is false.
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
    """An option's value in lower case, or nothing. If it is given more than once, the last one counts."""
    values = ["", *(option.value for option in options if (option.section, option.name) == (section, name))]
    return values[-1].strip('"').lower()
