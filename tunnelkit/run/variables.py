"""Telling a local command where a tunnel's forwards are: `{db.port}` in its arguments, and TUNNEL_DB_PORT."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Sequence

from tunnelkit.config.file import read_env
from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.names import suggestion
from tunnelkit.model.status import ForwardStatus, listener_of, url_of

log = logging.getLogger(__name__)

PRIVATE_PREFIX = "run_proxy_"
"""The start of the name of a forward that `run --proxy` adds for one command. Other commands are not told of it."""

_PLACEHOLDER = re.compile(r"\{([a-z][a-z0-9_]*)\.(\w+)\}")
_VARIABLE_FIELDS = ("host", "port", "address")
_FIELDS = (*_VARIABLE_FIELDS, "url", "http_url")


def shared(forwards: Iterable[ForwardStatus]) -> list[ForwardStatus]:
    """Return the forwards that any command may use, leaving out each command's private proxy."""
    return [forward for forward in forwards if not forward.name.startswith(PRIVATE_PREFIX)]


def variables(plan: Plan, forwards: Sequence[ForwardStatus]) -> dict[str, str]:
    """Return TUNNEL_<NAME>_HOST, _PORT and _ADDRESS for each forward. A unix socket has only the last.

    A plan from an entry of tunnelkit.toml also gets that entry's `env` table, with its placeholders filled in. The
    table is read from the file at each call. Raises SettingsError if it cannot be read or filled in.
    """
    table = read_env(plan.file, plan.entry) if plan.file and plan.entry else {}
    places = {
        _variable(forward.name, field): value
        for forward in forwards
        for field, value in _fields(forward).items()
        if field in _VARIABLE_FIELDS
    }
    return places | {key: fill_in(value, forwards, plan.removed, doubts_any=True) for key, value in table.items()}


def inherited(plan: Plan, forwards: Sequence[ForwardStatus]) -> list[str]:
    """Return the names of this process's TUNNEL_* variables that refer to the tunnel's forwards, present or removed.

    The caller should unset them, as they may be left from another tunnel. `variables` does not replace them all: it
    sets nothing for a removed forward, and no host or port for a unix socket.
    """
    names = [*(forward.name for forward in forwards), *plan.removed]
    return sorted(os.environ.keys() & {_variable(name, field) for name in names for field in _VARIABLE_FIELDS})


def fill_in(
    text: str, forwards: Iterable[ForwardStatus], removed: Collection[str] = (), doubts_any: bool = False
) -> str:
    """Replace each `{NAME.FIELD}` in `text` with that forward's host, port, address, url or http_url.

    All other braces are left as they are. A warning is logged for an unknown field, and for a NAME that looks like a
    misspelt forward's or, with `doubts_any`, for every unknown NAME. Raises SettingsError for any field of a unix
    socket but its address, and for a forward that has been `removed`.
    """
    by_name = {forward.name: forward for forward in forwards}

    def value(match: re.Match[str]) -> str:
        name, field = match.groups()
        if name not in by_name:
            if name in removed and field in _FIELDS:
                raise SettingsError(
                    f"{match[0]} cannot be filled in: the forward {name} was removed from the running tunnel. "
                    "Bring it back with `tunnelkit add` or `tunnelkit reload`."
                )
            hint = suggestion(name, by_name)
            if field in _FIELDS and (hint or doubts_any):
                log.warning("%s is left as it is: no forward has that name.%s", match[0], hint)
            return match[0]
        if field not in _FIELDS:
            hint = suggestion(field.lower(), _FIELDS) or f" It has {', '.join(_FIELDS)}."
            log.warning("%s is left as it is: a forward has no such field.%s", match[0], hint)
            return match[0]
        fields = _fields(by_name[name])
        if field not in fields:
            raise SettingsError(f"The forward {name} is a unix socket, with no host or port. Use its address.")
        return fields[field]

    return _PLACEHOLDER.sub(value, text)


def _variable(name: str, field: str) -> str:
    return f"TUNNEL_{name}_{field}".upper()


def _fields(forward: ForwardStatus) -> dict[str, str]:
    if forward.host is None:
        return {"address": forward.address}
    url = url_of(forward.kind, listener_of(forward))
    place = {"host": forward.host, "port": str(forward.port), "address": forward.address}
    return place | {"url": url, "http_url": f"http://{forward.address}"}
