"""Telling a local command where a tunnel's forwards are: `{db.port}` in its arguments, and TUNNEL_DB_PORT."""

import logging
import re

from tunnelkit.errors import SettingsError
from tunnelkit.model.names import suggestion
from tunnelkit.model.status import ForwardStatus, Status, listener_of, url_of

log = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"\{([a-z][a-z0-9_]*)\.(host|port|address|url)\}")


def fill_in(text: str, status: Status) -> str:
    """Replace `{NAME.port}` and its kin for the tunnel's own forwards. All other braces stay."""
    forwards = {forward.name: forward for forward in status.forwards}

    def value(match: re.Match[str]) -> str:
        name, member = match.groups()
        if name not in forwards:
            if hint := suggestion(name, forwards):
                log.warning("%s is left as it is: no forward has that name.%s", match[0], hint)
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
    return {"host": forward.host, "port": str(forward.port), "address": forward.address, "url": url}
