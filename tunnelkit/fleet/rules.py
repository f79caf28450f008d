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

_EXCLUSIVE = {
    "MachineID": ("MachineOf", "Conflicts", "Global", "Replaces"),
    "Global": ("MachineOf", "Replaces"),
    "Conflicts": ("Replaces",),
}


def check_name(name: str) -> str:
    stem, dot, suffix = name.rpartition(".") if isinstance(name, str) else ("", "", "")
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
    return name.rpartition(".")[0].partition("@")[1:] == ("@", "")


def check_state(name: str, state: str) -> None:
    if state not in STATES:
        raise SettingsError(f"Bad state {str(state)[:80]!r}: a unit is inactive, loaded or launched.")
    if is_template(name) and state != "inactive":
        raise SettingsError(f"{name} is a template, so cannot be {state}. Use an instance: {name.replace('@', '@1')}.")


def is_global(options: Iterable[Option]) -> bool:
    given = [value for section, name, value in options if (section, name) == ("X-Fleet", "Global")]
    return bool(given) and given[-1].strip('"').lower() in ("true", "yes", "1", "on", "t")


def check_options(name: str, options: list[Option]) -> None:
    given: dict[str, list[str]] = {}
    for section, key, value in options:
        if section == "X-Fleet" and value and (key != "Global" or is_global(options)):
            given.setdefault(key, []).extend(word.strip('"') for word in value.split())
    for key, others in _EXCLUSIVE.items():
        for other in others:
            if key in given and other in given:
                raise SettingsError(f"In [X-Fleet] of {name}, {key} cannot go with {other}. Remove one.")
    for key in ("Conflicts", "Replaces"):
        for peer in given.get("MachineOf", ()):
            if any(fnmatchcase(peer, pattern) for pattern in given.get(key, ())):
                raise SettingsError(f"In [X-Fleet] of {name}, {key} rules out MachineOf={peer}. Change one.")
