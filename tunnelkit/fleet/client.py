"""The fleet client."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote

import httpx2

from tunnelkit.config.options import Path
from tunnelkit.errors import FleetError, TunnelError, reworded
from tunnelkit.fleet import records, rules
from tunnelkit.fleet.records import Applied, Machine, State, Unit, UnitState
from tunnelkit.fleet.socket_transport import SocketTransport
from tunnelkit.fleet.unit_file import Option, parse_unit, unit_text
from tunnelkit.http import Transport, diffs, service
from tunnelkit.http.service import Client, Params, Service, UncheckedJSON, variable
from tunnelkit.model.secrets import printable

if TYPE_CHECKING:
    from tunnelkit.api.tunnel import Tunnel

log = logging.getLogger("tunnelkit.fleet")

T = TypeVar("T")

DEFAULT_ENDPOINT = "unix:///var/run/fleet.sock"

MAX_PAGES = 10_000
"""This is far more than any cluster fills. It ends the listing of a server that always offers another page."""

_FIRST_POLL = 0.1
"""Seconds before `wait` asks again. It starts short, so that a quick change is seen quickly."""

_POLL_GROWTH = 1.5
_MAX_POLL = 1.0
"""The pause grows by this factor up to this many seconds, so that a long wait puts little load on fleet."""


class _API(Service):
    """Owns the transport to fleet, and knows how fleet words a refusal."""

    name = "fleet"
    prefix = "/fleet/v1"
    error = FleetError

    def explain(self, reply: httpx2.Response) -> str:
        said = reply.text
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            said = str(reply.json()["error"]["message"])
        if not said and reply.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
            said = "It gives no reason: see fleet's log. A unit that always fails so must be removed in etcd"
        if not said:
            return ""
        return printable(said).rstrip(".") + "."


class Fleet(Client):
    """fleet's API, at an endpoint as the gateway sees it: a socket's path, or a unix, http or https URL.

    It owns its connections to fleet, but not the tunnel.
    What is not given comes from the FLEETCTL_* variables. `timeout` is how long fleet may stay silent.
    Calls raise FleetError, the tunnel's own errors, or SettingsError for input that is refused before it is sent.
    """

    def __init__(
        self,
        tunnel: "Tunnel",
        endpoint: str | None = None,
        *,
        ca_file: Path | None = None,
        cert_file: Path | None = None,
        key_file: Path | None = None,
        timeout: float = service.DEFAULT_TIMEOUT,
    ) -> None:
        tls_given = bool(ca_file or cert_file or key_file)
        address = _address(endpoint or variable("FLEETCTL_ENDPOINT") or DEFAULT_ENDPOINT, tls_given)
        transport: httpx2.AsyncBaseTransport
        if address.uses_tls:
            transport = Transport(
                tunnel,
                address.target,
                ca_file=ca_file or variable("FLEETCTL_CA_FILE"),
                cert_file=cert_file or variable("FLEETCTL_CERT_FILE"),
                key_file=key_file or variable("FLEETCTL_KEY_FILE"),
            )
        elif address.is_socket:
            transport = SocketTransport(tunnel, address.target)
        else:
            transport = Transport(tunnel, address.target)
        self._api = _API(transport, address, timeout)
        super().__init__(self._api)

    def __repr__(self) -> str:
        return f"<Fleet {self._api.address.target}>"

    async def machines(self) -> list[Machine]:
        return await self._pages("/machines", "machines", records.machine_from_json, {})

    async def units(self) -> list[Unit]:
        return await self._pages("/units", "units", records.unit_from_json, {})

    async def states(self, name: str | None = None, *, machine_id: str | None = None) -> list[UnitState]:
        """One for each unit and machine, or only those of one unit or one machine."""
        filters = {}
        if name:
            filters["unitName"] = name
        if machine_id:
            filters["machineID"] = machine_id
        return await self._pages("/state", "states", records.unit_state_from_json, filters)

    async def unit(self, name: str) -> Unit | None:
        """The unit, or None if fleet has no such unit."""
        reply = await self._api.request("GET", _path(name), allow=[HTTPStatus.NOT_FOUND])
        if self._is_missing(reply):
            return None
        with self._api.reading(reply) as item:
            return records.unit_from_json(item)

    async def apply(
        self, name: str, text: str, *, state: State | None = None, replace: bool = False, dry_run: bool = False
    ) -> Applied:
        """Make a unit have this unit file. Other content is a FleetError with the diff, unless `replace` is set.

        With no `state`, an existing unit keeps its own, and a new one is launched unless it is a template.
        It returns once fleet has the unit; `wait` waits for a machine to act on it.
        """
        rules.check_name(name)
        options = parse_unit(text)
        rules.check_options(name, options)
        if state is not None:
            rules.check_state(name, state)
        live = await self.unit(name)
        if state is None:
            state = _default_state(name, live)
            rules.check_state(name, state)
        live_text = live.text if live else None
        diff = diffs.diff(name, live_text, unit_text(options))

        if live and not diff:
            if live.desired_state == state:
                return Applied(name, "unchanged", state, "")
            if not dry_run:
                await self.set_state(name, state)
            return Applied(name, "updated", state, "")

        if live and not replace and not dry_run:
            raise FleetError(
                f"{name} has other content in fleet, and replacing it restarts it. Nothing was changed. "
                f"If that is meant, add --replace (replace=True in Python).\n{diff.rstrip()}"
            )
        if not dry_run:
            await self._write(name, options, state, replace)
        return Applied(name, "replaced" if live else "created", state, diff)

    async def set_state(self, name: str, state: State) -> None:
        """Set an existing unit's desired state. Raises FleetError if there is no such unit."""
        path = _path(name)
        rules.check_state(name, state)
        reply = await self._api.request("PUT", path, json={"desiredState": state}, allow=[HTTPStatus.CONFLICT])
        # fleet takes this for an attempt to create the missing unit, and refuses it for having no options.
        if reply.status_code == HTTPStatus.CONFLICT:
            raise no_such_unit(name)

    async def destroy(self, name: str) -> bool:
        """Stop and remove a unit. Returns whether there was one."""
        reply = await self._api.request("DELETE", _path(name), allow=[HTTPStatus.NOT_FOUND])
        return not self._is_missing(reply)

    async def wait(self, name: str, state: State | None = None, *, timeout: float = 60) -> Unit:
        """Wait until a unit is in `state` (by default its desired one) with its present content, or raise FleetError.

        `launched` means that systemd was told to start it. Whether it is running is in `states`.
        """
        rules.check_name(name)
        if state is not None:
            rules.check_state(name, state)
        timeout = service.seconds(timeout, "timeout")
        pause = _FIRST_POLL
        obstacle: str | None = "fleet has not answered"
        try:
            async with asyncio.timeout(timeout):
                while True:
                    unit = await self.unit(name)
                    if unit is None:
                        raise no_such_unit(name)
                    state = state or unit.desired_state
                    reports = await self.states(name)
                    obstacle = _obstacle(state, unit, reports)
                    if obstacle is None:
                        return unit
                    await asyncio.sleep(pause)
                    pause = min(pause * _POLL_GROWTH, _MAX_POLL)
        except TimeoutError:
            raise FleetError(f"{name} is not {state or 'ready'} after {timeout:g} s: {obstacle}.") from None

    async def request(
        self, method: str, path: str, *, params: Params | None = None, json: object = None, content: bytes | None = None
    ) -> httpx2.Response:
        """Any other call, such as `PATCH /machines`, unchecked. A status other than 2xx raises FleetError."""
        return await self._api.request(method, path, params=params, json=json, content=content)

    async def _write(self, name: str, options: list[Option], state: State, replace: bool) -> None:
        """Create a unit or replace its content. Where fleet cannot replace in place, destroy it and create it again."""
        path = _path(name)
        body = {"desiredState": state, "options": [option._asdict() for option in options]}
        reply = await self._api.request("PUT", path, json=body)
        if reply.status_code != HTTPStatus.NO_CONTENT:
            return
        # The unit was there already. Before 0.13, fleet then reports success but keeps the old content, so we look.
        stored = await self.unit(name)
        if stored is not None and stored.text == unit_text(options):
            return
        if not replace:
            raise FleetError(f"Something else created {name} meanwhile, with other content. Apply it again.")
        await self.destroy(name)
        try:
            await self._api.request("PUT", path, json=body)
        except TunnelError as error:
            message = f"{error}\nThis fleet cannot replace in place, so {name} had been destroyed. Apply it again."
            raise reworded(error, message) from error.__cause__

    async def _pages(
        self, path: str, key: str, from_json: Callable[[UncheckedJSON], T], filters: dict[str, str]
    ) -> list[T]:
        """The items under `key` on every page of a listing. Each comes once, though fleet may repeat one."""
        found: dict[object, T] = {}
        params = filters
        for _ in range(MAX_PAGES):
            reply = await self._api.request("GET", path, params=params)
            with self._api.reading(reply) as page:
                for item in page.get(key) or ():
                    found[_identity(key, item)] = from_json(item)
                token = page.get("nextPageToken")
            if not token:
                return list(found.values())
            params = {**filters, "nextPageToken": token}
        raise FleetError(f"fleet's list of {key} has not ended after {MAX_PAGES} pages. Check the endpoint.")

    def _is_missing(self, reply: httpx2.Response) -> bool:
        """Whether fleet says that there is no such unit. Any other server's 404 raises FleetError."""
        if reply.status_code != HTTPStatus.NOT_FOUND:
            return False
        if "unit does not exist" not in reply.text:
            raise self._api.foreign(reply)
        return True


def no_such_unit(name: str) -> FleetError:
    return FleetError(f"fleet has no unit {name}. Check the name, or apply its unit file first.", 404)


def _address(endpoint: str, tls_given: bool) -> service.Address:
    """Of a list with commas only the first is used, as in fleetctl. A comma in a bare path is part of it."""
    first, _, others = str(endpoint).partition(",")
    if first.startswith("/"):
        first = endpoint
        others = ""
    address = service.parse_address(first, "fleet endpoint", None, tls_given)
    service.check_tls(address, tls_given)
    if others:
        log.warning("Several fleet endpoints were given. As in fleetctl, only the first is used: %s.", address.target)
    return address


def _path(name: str) -> str:
    """Where a unit is read and written. Raises SettingsError for a bad name."""
    return "/units/" + quote(rules.check_name(name), safe="")


def _identity(listing: str, item: UncheckedJSON) -> tuple[object, ...]:
    """What tells an item from the others of its listing, so that one that a change between pages repeats is known."""
    identity = (item.get("id"), item.get("name"))
    if listing == "states":
        # A unit has one state on each machine. In the list of units, one that has moved is still the same unit.
        return (*identity, item.get("machineID"))
    return identity


def _default_state(name: str, live: Unit | None) -> State:
    if rules.is_template(name):
        return "inactive"
    if live:
        return live.desired_state
    return "launched"


def _obstacle(state: State, unit: Unit, reports: list[UnitState]) -> str | None:
    """Why the unit does not yet count as being in `state`, or None if it does."""
    if state != "inactive" and any(report.hash not in ("", unit.hash) for report in reports):
        return "a machine still has its old content"
    active_states = {report.active_state for report in reports}
    if rules.is_global(unit.options):
        current = None
        placed = bool(reports)
        reached = _global_unit_reached(state, unit, active_states)
    else:
        current = unit.current_state
        placed = bool(unit.machine_id)
        reached = current == state
    if reached:
        return None
    if unit.desired_state != state:
        return f"its desired state is {unit.desired_state}"
    if not placed and state != "inactive":
        return "no machine has taken it. Check its [X-Fleet] section against the machines"
    return f"it is still {current or ', '.join(sorted(active_states))}"


def _global_unit_reached(state: State, unit: Unit, active_states: set[str]) -> bool:
    """Judge a global unit by what systemd says on its machines, since fleet keeps no current state for one."""
    if state == "inactive":
        return not active_states
    if not active_states:
        return False
    if state == "loaded":
        return active_states <= {"inactive", "failed"}
    if "inactive" not in active_states:
        return True
    # A unit that has run and ended looks like one that is only loaded, so its desired state has to decide.
    return unit.desired_state == "launched" and rules.may_rest_inactive(unit.options)
