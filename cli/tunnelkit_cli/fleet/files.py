"""Unit files on this machine: those that `apply` is given, and those that `start` finds as fleetctl does."""

import contextlib
import logging
import os
import re

from tunnelkit.errors import SettingsError
from tunnelkit.fleet import Fleet, Unit, parse_unit, rules
from tunnelkit.fleet.client import no_such_unit
from tunnelkit.model.secrets import shown
from tunnelkit_cli.inputs import about, read_text

log = logging.getLogger("tunnelkit.cli")

_DOUBTFUL = {
    r"(?m)^[^\"'\n]*\s# ": "a '#', which stays in its value: unit files have no trailing comments",
    "\xa0": "a no-break space, which systemd does not take for a space",
}
"""Patterns for values that are legal but probably not what was meant, each with the words of its warning."""


def read_units(paths: list[str]) -> dict[str, str]:
    """Return each file's text by its unit's name. Warns of doubtful values, and raises SettingsError for a bad file."""
    texts: dict[str, str] = {}
    for path in paths:
        name = os.path.basename(path)
        if name in texts:
            raise SettingsError(f"{shown(path)}: Another file is also called {name}. Keep one.")
        texts[name] = _read_unit(path)
    return texts


async def text_for_new_unit(fleet: Fleet, name: str, folder: str) -> str:
    """Return the content for a unit that fleet lacks: its file in `folder`, or else its template in fleet or there.

    Raises FleetError if there is none of these.
    """
    path = _find_file(name, folder)
    template_name = rules.template_of(name)
    if template_name and path != os.path.join(folder, name):
        template = await fleet.unit(template_name)
        if template:
            warn_if_file_differs(template, folder)
            return template.text
    if path is None:
        raise no_such_unit(name)
    return _read_unit(path)


def warn_if_file_differs(unit: Unit, folder: str) -> None:
    """Warn if `folder` has other content for this unit, as the user may believe that it is being started."""
    path = _find_file(unit.name, folder)
    # The file is not going to be used, so a fault in it stops nothing.
    with contextlib.suppress(SettingsError):
        if path and parse_unit(read_text(path)) != unit.options:
            log.warning(
                "%s in fleet differs from %s, and is kept. `apply --replace` changes it.", unit.name, shown(path)
            )


def _find_file(name: str, folder: str) -> str | None:
    """Return the path of the unit's own file or, failing that, of its template's."""
    paths = [os.path.join(folder, each) for each in (name, rules.template_of(name)) if each]
    return next(filter(os.path.isfile, paths), None)


def _read_unit(path: str) -> str:
    name = os.path.basename(path)
    text = read_text(path)
    with about(path):
        rules.check_name(name)
        options = parse_unit(text)
        rules.check_options(name, options)
    for option in options:
        for pattern, doubt in _DOUBTFUL.items():
            if re.search(pattern, option.value):
                log.warning("%s: %s has %s.", name, option.name, doubt)
    return text
