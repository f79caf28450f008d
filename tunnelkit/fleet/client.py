"""The `Fleet` class, which is the entry point of the adapter."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import quote

import httpx2

from tunnelkit.api.tunnel import Tunnel
from tunnelkit.config.options import Path
from tunnelkit.errors import FleetError, TunnelError, reworded
from tunnelkit.fleet import records, rules
from tunnelkit.fleet.records import Applied, Machine, State, Unit, UnitState
from tunnelkit.fleet.socket_transport import SocketTransport
from tunnelkit.fleet.unit_file import Option, parse_unit, unit_text
from tunnelkit.http import Transport, diffs, rest
from tunnelkit.model.secrets import printable

log = logging.getLogger("tunnelkit.fleet")

T = TypeVar("T")

DEFAULT_ENDPOINT = "unix:///var/run/fleet.sock"
"""Where fleet listens on the gateway, unless an argument or FLEETCTL_ENDPOINT says otherwise."""

_NO_SUCH_UNIT = "unit does not exist"
"""The words by which fleet's own 404 is told from that of another server."""

MAX_PAGES = 10_000
"""The most pages in one listing. No cluster fills so many, but a faulty server may always offer another."""


class _FleetAPI(rest.RestAPI):
    """The transport to fleet, with the knowledge of how fleet words a refusal."""

    name = "fleet"
    prefix = "/fleet/v1"
    error = FleetError

    def explain(self, reply: httpx2.Response) -> str:
        said = reply.text
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            said = str(reply.json()["error"]["message"])
        if not said and reply.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
            said = "It gives no reason: see fleet's log. A unit that always fails so must be removed in etcd"
        return said and printable(said).rstrip(".") + "."


class Fleet(rest.Adapter):
    """fleet's API, at an endpoint as the gateway sees it: a socket's path, or a unix, http or https URL.

    It owns its connections to fleet, but not the tunnel. Use it with `async with`, or call `aclose`.

    What is not given comes from the FLEETCTL_* variables. `timeout` is how long fleet may stay silent.
    Calls raise FleetError, the tunnel's own errors, or SettingsError for input that is refused before it is sent.
    """

    def __init__(
        self,
        tunnel: Tunnel,
        endpoint: str | None = None,
        *,
        ca_file: Path | None = None,
        cert_file: Path | None = None,
        key_file: Path | None = None,
        timeout: float = rest.DEFAULT_TIMEOUT,
    ) -> None:
        endpoint = endpoint or rest.variable("FLEETCTL_ENDPOINT") or DEFAULT_ENDPOINT
        address = _address(str(endpoint), tls_given=bool(ca_file or cert_file or key_file))
        transport: httpx2.AsyncBaseTransport
        if address.target.startswith("/"):
            transport = SocketTransport(tunnel, address.target)
        else:
            transport = Transport(
                tunnel,
                address.target,
                ca_file=ca_file or address.tls_variable("FLEETCTL_CA_FILE"),
                cert_file=cert_file or address.tls_variable("FLEETCTL_CERT_FILE"),
                key_file=key_file or address.tls_variable("FLEETCTL_KEY_FILE"),
            )
        self._api = _FleetAPI(transport, address, timeout)

    async def machines(self) -> list[Machine]:
        """Return the machines of the cluster."""
        return await self._pages("/machines", "machines", records.machine_from_json, {})

    async def units(self) -> list[Unit]:
        """Return every unit that fleet holds, in the order of their names."""
        return await self._pages("/units", "units", records.unit_from_json, {})

    async def states(self, name: str | None = None, *, machine_id: str | None = None) -> list[UnitState]:
        """Return what systemd says of each unit on each machine, or only of one unit or on one machine."""
        filters = {key: value for key, value in (("unitName", name), ("machineID", machine_id)) if value}
        return await self._pages("/state", "states", records.unit_state_from_json, filters)

    async def unit(self, name: str) -> Unit | None:
        """Return the unit, or None if fleet has no such unit."""
        reply = await self._api.request("GET", _path(name), allow=[HTTPStatus.NOT_FOUND])
        if self._api.is_missing(reply, _NO_SUCH_UNIT):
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
        state = state or ("inactive" if rules.is_template(name) else live.desired_state if live else "launched")
        # A state that another program has corrupted must not be written back.
        rules.check_state(name, state)
        diff = diffs.diff(name, live.text if live else None, unit_text(options))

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
        return not self._api.is_missing(reply, _NO_SUCH_UNIT)

    async def wait(self, name: str, state: State | None = None, *, timeout: float = 60) -> Unit:
        """Wait until a unit is in `state` (by default its desired one) with its present content, or raise FleetError.

        `launched` means that systemd was told to start it. Whether it is running is in `states`. A global unit counts
        as launched once no machine reports it inactive. For a oneshot without RemainAfterExit, or a unit with a
        condition, any report will do.
        """
        rules.check_name(name)
        if state is not None:
            rules.check_state(name, state)
        timeout = rest.seconds(timeout, "timeout")
        pause = 0.1
        obstacle: str | None = "fleet has not answered"
        try:
            async with asyncio.timeout(timeout):
                while True:
                    unit = await self.unit(name)
                    if unit is None:
                        raise no_such_unit(name)
                    state = state or unit.desired_state
                    obstacle = _obstacle(state, unit, await self.states(name))
                    if obstacle is None:
                        return unit
                    await asyncio.sleep(pause)
                    # The pause grows, so that a quick change is seen quickly and a long wait puts little load on fleet.
                    pause = min(pause * 1.5, 1.0)
        except TimeoutError:
            raise FleetError(f"{name} is not {state or 'ready'} after {timeout:g} s: {obstacle}.") from None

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
        self, path: str, key: str, from_json: Callable[[rest.UncheckedJSON], T], filters: dict[str, str]
    ) -> list[T]:
        """Return the items under `key` on every page of a listing, each once, though fleet may repeat one."""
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


def no_such_unit(name: str) -> FleetError:
    """Return the error to raise for a unit that fleet does not have."""
    return FleetError(f"fleet has no unit {name}. Check the name, or apply its unit file first.", 404)


def _address(endpoint: str, tls_given: bool) -> rest.BaseURL:
    """Parse an endpoint. Of a list with commas only the first is used, but a comma in a bare path is part of it."""
    first, *others = [endpoint] if endpoint.startswith("/") else endpoint.split(",")
    address = rest.parse_address(first, "fleet endpoint", None, tls_given)
    if any(others):
        log.warning("Several fleet endpoints were given. As in fleetctl, only the first is used: %s.", address.target)
    return address


def _path(name: str) -> str:
    """Return the URL path of a unit. Raises SettingsError for a bad name."""
    return "/units/" + quote(rules.check_name(name), safe="")


def _identity(listing: str, item: rest.UncheckedJSON) -> tuple[object, ...]:
    """Return what tells an item from the others of its listing. A change between two pages can repeat an item."""
    # A unit has one state on each machine. In the list of units, one that has moved is still the same unit.
    return item.get("id"), item.get("name"), item.get("machineID") if listing == "states" else None


def _obstacle(state: State, unit: Unit, reports: list[UnitState]) -> str | None:
    """Say why the unit does not yet count as being in `state`, or return None if it does."""
    if state != "inactive" and any(report.hash not in ("", unit.hash) for report in reports):
        return "a machine still has its old content"
    active_states = {report.active_state for report in reports}
    is_global = rules.is_global(unit.options)
    current = None if is_global else unit.current_state
    if _global_unit_reached(state, unit, active_states) if is_global else current == state:
        return None
    if unit.desired_state != state:
        return f"its desired state is {unit.desired_state}"
    if state != "inactive" and not (reports if is_global else unit.machine_id):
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
