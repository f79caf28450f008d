"""Telling a local command where a tunnel's forwards are: `{db.port}` in its arguments, and TUNNEL_DB_PORT."""

import logging
import re

from tunnelkit.errors import SettingsError
from tunnelkit.model.names import suggestion
from tunnelkit.model.status import ForwardStatus, Status, listener_of, url_of

log = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"\{([a-z][a-z0-9_]*)\.(\w+)\}")
_FIELDS = ("host", "port", "address", "url", "http_url")


def fill_in(text: str, status: Status, doubts_any: bool = False) -> str:
    """Replace `{NAME.port}` and its kin for the tunnel's own forwards. All other braces stay.

    It warns of a near miss or, if it `doubts_any`, of every field of a forward that is not there.
    """
    forwards = {forward.name: forward for forward in status.forwards}

    def value(match: re.Match[str]) -> str:
        name, member = match.groups()
        if name not in forwards:
            hint = suggestion(name, forwards)
            if member in _FIELDS and (hint or doubts_any):
                log.warning("%s is left as it is: no forward has that name.%s", match[0], hint)
            return match[0]
        if member not in _FIELDS:
            hint = suggestion(member.lower(), _FIELDS) or f" It has {', '.join(_FIELDS)}."
            log.warning("%s is left as it is: a forward has no such field.%s", match[0], hint)
            return match[0]
        members = _members(forwards[name])
        if member not in members:
            raise SettingsError(f"The forward {name} is a unix socket, with no host or port. Use its address.")
        return members[member]

    return _PLACEHOLDER.sub(value, text)


def variables(status: Status) -> dict[str, str]:
    return {
        f"TUNNEL_{forward.name}_{member}".upper(): value
        for forward in status.forwards
        for member, value in _members(forward).items()
        if member in ("host", "port", "address")
    }


def _members(forward: ForwardStatus) -> dict[str, str]:
    if forward.host is None:
        return {"address": forward.address}
    url = url_of(forward.kind, listener_of(forward))
    place = {"host": forward.host, "port": str(forward.port), "address": forward.address}
    return place | {"url": url, "http_url": f"http://{forward.address}"}
