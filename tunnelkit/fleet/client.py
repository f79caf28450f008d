"""The fleet client."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import quote

import httpx2

from tunnelkit.config.options import Path
from tunnelkit.config.secrets import printable
from tunnelkit.errors import FleetError, TunnelError
from tunnelkit.fleet import rules
from tunnelkit.fleet.records import Applied, Machine, State, Unit, UnitState
from tunnelkit.fleet.socket_route import SocketRoute
from tunnelkit.fleet.unit_file import parse_unit, unit_text
from tunnelkit.http import Transport, service
from tunnelkit.http.service import Params, Service, variable

if TYPE_CHECKING:
    from tunnelkit import Tunnel

T = TypeVar("T")

DEFAULT_ENDPOINT = "unix:///var/run/fleet.sock"
MAX_PAGES = 10_000
_POLL, _MAX_POLL = 0.1, 1.0


class _API(Service):
    name, prefix, error = "fleet", "/fleet/v1", FleetError

    def explain(self, reply: httpx2.Response) -> str:
        said = reply.text
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            said = str(reply.json()["error"]["message"])
        if not said and reply.status_code == 500:
            said = "It gives no reason: see fleet's log. A unit that always fails so must be removed in etcd"
        return printable(said).rstrip(".") + "." if said else ""


class Fleet:
    """fleet's API, at an endpoint as the gateway sees it: a socket's path, or a unix, http or https URL.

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
        endpoint = endpoint or variable("FLEETCTL_ENDPOINT") or DEFAULT_ENDPOINT
        tls_given = bool(ca_file or cert_file or key_file)
        address = service.parse_address(endpoint, "fleet endpoint", None, tls_given)
        service.check_tls(address, tls_given)
        transport: httpx2.AsyncBaseTransport
        if address.url.startswith("https:"):
            transport = Transport(
                tunnel,
                address.target,
                ca_file=ca_file or variable("FLEETCTL_CA_FILE"),
                cert_file=cert_file or variable("FLEETCTL_CERT_FILE"),
                key_file=key_file or variable("FLEETCTL_KEY_FILE"),
            )
        else:
            transport = (SocketRoute if address.target.startswith("/") else Transport)(tunnel, address.target)
        self._api = _API(transport, address, timeout)

    def __repr__(self) -> str:
        return f"<Fleet {self._api.address.target}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. The tunnel stays open."""
        await self._api.aclose()

    async def machines(self) -> list[Machine]:
        return await self._pages("/machines", "machines", Machine._from_json, {})

    async def units(self) -> list[Unit]:
        return await self._pages("/units", "units", Unit._from_json, {})

    async def states(self, name: str | None = None, *, machine_id: str | None = None) -> list[UnitState]:
        """One for each unit and machine, or only those of one unit or one machine."""
        filters = {key: value for key, value in (("unitName", name), ("machineID", machine_id)) if value}
        return await self._pages("/state", "states", UnitState._from_json, filters)

    async def unit(self, name: str) -> Unit | None:
        reply = await self._api.request("GET", _path(name), allow=[404])
        if self._is_missing(reply):
            return None
        with self._api.reading(reply) as item:
            return Unit._from_json(item)

    async def apply(
        self, name: str, text: str, *, state: State | None = None, replace: bool = False, dry_run: bool = False
    ) -> Applied:
        """Make a unit have this unit file. Other content is a FleetError with the diff, unless `replace` is set.

        With no `state`, an existing unit keeps its own, and a new one is launched unless it is a template.
        It returns once fleet has the unit; `wait` waits for a machine to act on it.
        """
        path, options = _path(name), parse_unit(text)
        rules.check_options(name, options)
        if state is not None:
            rules.check_state(name, state)
        live = await self.unit(name)
        state = state or ("inactive" if rules.is_template(name) else live.desired_state if live else "launched")
        rules.check_state(name, state)
        diff = service.diff(name, live.text if live else None, unit_text(options))
        if live and not diff:
            if live.desired_state != state and not dry_run:
                await self.set_state(name, state)
            return Applied(name, "unchanged" if live.desired_state == state else "updated", state, "")
        if live and not replace and not dry_run:
            raise FleetError(
                f"{name} has other content in fleet, and replacing it restarts it. Nothing was changed. "
                f"If that is meant, add --replace (replace=True in Python).\n{diff.rstrip()}"
            )
        if not dry_run:
            body = {"desiredState": state, "options": [option._asdict() for option in options]}
            if (await self._api.request("PUT", path, json=body)).status_code == 204:
                await self._replace_if_ignored(name, unit_text(options), body, replace)
        return Applied(name, "replaced" if live else "created", state, diff)

    async def set_state(self, name: str, state: State) -> None:
        """Set an existing unit's desired state."""
        path = _path(name)
        rules.check_state(name, state)
        if (await self._api.request("PUT", path, json={"desiredState": state}, allow=[409])).status_code == 409:
            raise no_such_unit(name)

    async def destroy(self, name: str) -> bool:
        """Stop and remove a unit. Returns whether there was one."""
        return not self._is_missing(await self._api.request("DELETE", _path(name), allow=[404]))

    async def wait(self, name: str, state: State | None = None, *, timeout: float = 60) -> Unit:
        """Wait until a unit is in `state` (by default its desired one) with its present content, or raise FleetError.

        `launched` means that systemd was told to start it. Whether it is running is in `states`.
        """
        rules.check_name(name)
        if state is not None:
            rules.check_state(name, state)
        timeout, pause = service.seconds(timeout, "timeout"), _POLL
        why: str | None = "fleet has not answered"
        try:
            async with asyncio.timeout(timeout):
                while unit := await self.unit(name):
                    state = state or unit.desired_state
                    if not (why := _why_not(state, unit, await self.states(name))):
                        return unit
                    await asyncio.sleep(pause)
                    pause = min(pause * 1.5, _MAX_POLL)
        except TimeoutError:
            raise FleetError(f"{name} is not {state or 'ready'} after {timeout:g} s: {why}.") from None
        raise no_such_unit(name)

    async def request(
        self, method: str, path: str, *, params: Params | None = None, json: object = None, content: bytes | None = None
    ) -> httpx2.Response:
        """Any other call, such as `PATCH /machines`, unchecked. A status other than 2xx raises FleetError."""
        return await self._api.request(method, path, params=params, json=json, content=content)

    async def _replace_if_ignored(self, name: str, text: str, body: object, replace: bool) -> None:
        """Before 0.13, fleet answers new content with success and keeps the old."""
        stored = await self.unit(name)
        if stored is not None and stored.text == text:
            return
        if not replace:
            raise FleetError(f"Something else created {name} meanwhile, with other content. Apply it again.")
        await self.destroy(name)
        try:
            await self._api.request("PUT", _path(name), json=body)
        except TunnelError as error:
            message = f"{error}\nThis fleet cannot replace in place, so {name} had been destroyed. Apply it again."
            raise service.reworded(error, message) from error.__cause__

    async def _pages(
        self, path: str, key: str, make: Callable[[Mapping[str, Any]], T], filters: dict[str, str]
    ) -> list[T]:
        found: dict[object, T] = {}  # a change between pages can make fleet repeat an item
        params = filters
        for _ in range(MAX_PAGES):
            with self._api.reading(await self._api.request("GET", path, params=params)) as page:
                for item in page.get(key) or ():
                    found[item.get("id"), item.get("name"), key == "states" and item.get("machineID")] = make(item)
                if not page.get("nextPageToken"):
                    return list(found.values())
                params = {**filters, "nextPageToken": page["nextPageToken"]}
        raise FleetError(f"fleet's list of {key} has not ended after {MAX_PAGES} pages. Check the endpoint.")

    def _is_missing(self, reply: httpx2.Response) -> bool:
        if reply.status_code == 404 and "unit does not exist" not in reply.text:
            raise self._api.foreign(reply)
        return reply.status_code == 404


def no_such_unit(name: str) -> FleetError:
    return FleetError(f"fleet has no unit {name}. Check the name, or apply its unit file first.", 404)


def _path(name: str) -> str:
    return "/units/" + quote(rules.check_name(name), safe="")


def _why_not(state: State, unit: Unit, reports: list[UnitState]) -> str | None:
    if state != "inactive" and any(report.hash not in ("", unit.hash) for report in reports):
        return "a machine still has its old content"
    if not rules.is_global(unit.options):
        reached, placed, now = unit.current_state == state, bool(unit.machine_id), unit.current_state
    else:  # fleet keeps no current state for these, so systemd's must do
        seen, placed, now = {report.active_state for report in reports}, bool(reports), None
        acted = seen <= {"inactive", "failed"} if state == "loaded" else "inactive" not in seen
        reached = not placed if state == "inactive" else placed and acted
    if reached:
        return None
    if unit.desired_state != state:
        return f"its desired state is {unit.desired_state}"
    if not placed and state != "inactive":
        return "no machine has taken it. Check its [X-Fleet] section against the machines"
    return f"it is still {now or ', '.join(sorted({report.active_state for report in reports}))}"
