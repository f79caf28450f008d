"""The key-value store."""

import builtins
import logging
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, Literal, overload
from urllib.parse import quote

import httpx2

from tunnelkit.consul import doubts, keys, sync
from tunnelkit.consul.exclusions import Exclusions
from tunnelkit.consul.keys import Entry
from tunnelkit.consul.sync import Changes
from tunnelkit.consul.watch_slots import WatchSlots
from tunnelkit.discovery.consul_api import API
from tunnelkit.discovery.pacing import Pacer, next_index
from tunnelkit.errors import ConsulError, GatewayError, SettingsError, TargetError
from tunnelkit.http.service import Params

if TYPE_CHECKING:
    from tunnelkit.api.tunnel import Tunnel

log = logging.getLogger("tunnelkit.consul")

_WAIT = 60
"""Seconds for which the agent may hold a watch's query. It bounds how long a silent agent goes unnoticed."""

_LONGEST_WAIT = _WAIT + _WAIT / 16
"""The agent adds up to a sixteenth to the wait, at random."""

_UINT64_LIMIT = 2**64
"""Consul keeps indexes and flags as unsigned 64-bit numbers."""

_INDEX_HEADER = "X-Consul-Index"


class KV:
    """`Consul.kv`. It borrows the client's connections, and owns its watches' share of them.

    A prefix is always a folder: `a` means `a/`, and never matches `ab/`.
    """

    def __init__(self, api: API, tunnel: "Tunnel | None" = None) -> None:
        self._tunnel = tunnel
        self._api = api
        self._slots = WatchSlots()

    async def get(self, key: str) -> Entry | None:
        """The key's entry, or None if there is no such key."""
        reply = await self._read(keys.checked(key), {})
        return _first(self._entries(reply))

    async def put(self, key: str, value: bytes | str, *, cas: int | None = None, flags: int = 0) -> bool:
        """Returns False, having written nothing, if `cas` is not the key's modify_index. 0 means that it is new."""
        path = f"/v1/kv/{keys.in_url(key)}"
        params = _number_params(cas=cas, flags=flags or None)
        reply = await self._api.request("PUT", path, params=params, content=keys.as_bytes(key, value))
        return self._api.succeeded(reply)

    async def delete(self, key: str, *, cas: int | None = None, recurse: bool = False) -> bool:
        """Delete a key or, with `recurse`, a prefix. A missing one is no error. Returns False only if `cas` fails."""
        params: Params = _number_params(cas=cas)
        if recurse:
            key = keys.folder(key)
            params = {"recurse": ""}
            if not key:
                raise SettingsError("Refusing to delete the root, which is every key in Consul. Name a prefix.")
            if cas is not None:
                raise SettingsError("cas is for one key, so it cannot go with recurse.")
        reply = await self._api.request("DELETE", f"/v1/kv/{keys.in_url(key)}", params=params)
        return self._api.succeeded(reply)

    async def list(self, prefix: str = "") -> builtins.list[Entry]:
        """Every entry under a prefix, at any depth, in the order of their keys."""
        reply = await self._read(keys.folder(prefix), {"recurse": ""})
        return self._entries(reply)

    async def sync(
        self,
        prefix: str,
        mapping: Mapping[str, bytes | str],
        *,
        exclude: Iterable[str] = (),
        allow_empty: bool = False,
        dry_run: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> Changes:
        """Make the keys under `prefix` exactly those of `mapping`, whose keys are relative to it.

        A change that fits in one transaction is atomic. A larger one writes before it deletes, and if it fails, the
        error says how far it got and another run finishes it. An empty mapping takes `allow_empty`.

        A key that fits `exclude`, which holds patterns in gitignore's syntax, is neither written nor deleted.
        `progress` is called after each request with the number of changes that are done, and that of all.
        """
        prefix = keys.folder(prefix)
        exclusions = Exclusions(exclude)
        wanted = sync.wanted(prefix, mapping, exclusions, allow_empty)
        if "*" in (self._api.params.get("ns"), self._api.params.get("partition")):
            raise SettingsError("A sync is for one namespace and partition, so neither can be *.")
        reply = await self._read(prefix, {"recurse": "", "consistent": ""})
        if reply.headers.get("X-Consul-Results-Filtered-By-ACLs") == "true":
            raise ConsulError(f"The token may not read all of {prefix}, so cannot make it match. Nothing was changed.")
        entries = self._entries(reply)
        if not entries and not wanted:
            # A prefix that the token may not read is listed as empty. Reading it as one key raises the refusal.
            await self.get(prefix)
        live = {entry.key: entry for entry in entries if not exclusions.covers(entry.key.removeprefix(prefix))}
        steps = sync.plan(live, wanted)
        doubts.warn_of(prefix, [step.key for step in steps if step.new is not None])
        if not dry_run:
            await sync.carry_out(self._api, prefix, steps, progress)
        return sync.summarise(steps)

    @overload
    def watch(self, key: str, *, recurse: Literal[False] = False) -> AsyncGenerator[Entry | None, None]: ...
    @overload
    def watch(self, key: str, *, recurse: Literal[True]) -> AsyncGenerator[builtins.list[Entry], None]: ...

    async def watch(self, key: str, *, recurse: bool = False) -> AsyncGenerator[object, None]:
        """What `get` (or with `recurse`, `list`) gives: now, and then whenever that changes.

        After the first answer it outlasts any outage of the link or the agent, and then gives the latest state.
        """
        if recurse:
            key = keys.folder(key)
            params = {"recurse": ""}
        else:
            key = keys.checked(key)
            params = {}
        reported = None
        index = 0
        pacer = Pacer()
        while True:
            await pacer.wait()
            try:
                async with self._slots.take(index) as may_block:
                    if may_block:
                        reply = await self._read(key, {**params, "index": index, "wait": f"{_WAIT}s"}, _LONGEST_WAIT)
                    else:
                        reply = await self._read(key, params)
            except (GatewayError, TargetError, ConsulError) as error:
                if reported is None or not self._is_temporary(error):
                    raise
                if not pacer.backing_off:
                    log.warning("%s Still watching.", error)
                pacer.failed()
                # A restarted agent may count from the start, and would sit on an index that is ahead of its own.
                index = 0
                continue
            pacer.succeeded()
            entries = self._entries(reply)
            index = next_index(index, int(reply.headers[_INDEX_HEADER]))
            if entries == reported:
                continue
            reported = entries
            if recurse:
                # The caller gets a copy, so that changing it cannot affect the next comparison.
                yield entries.copy()
            else:
                yield _first(entries)

    def _is_temporary(self, error: Exception) -> bool:
        """Whether the query that failed with this error may yet succeed if it is repeated."""
        if self._api.closed or (self._tunnel and self._tunnel.status().state in ("closed", "failed")):
            return False
        if not isinstance(error, ConsulError) or error.status is None:
            return True
        return error.status == HTTPStatus.TOO_MANY_REQUESTS or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR

    async def _read(self, key: str, params: Params, wait: float = 0) -> httpx2.Response:
        """Consul's reply for a key or prefix that has been checked. It has an index, even if its status is 404."""
        path = f"/v1/kv/{quote(key)}"
        reply = await self._api.request("GET", path, params=params, allow=[HTTPStatus.NOT_FOUND], wait=wait)
        # Only Consul sends this header. Without the check, any other server's 404 would be taken for "no keys".
        if not reply.headers.get(_INDEX_HEADER, "").isdecimal():
            raise self._api.foreign(reply)
        return reply

    def _entries(self, reply: httpx2.Response) -> builtins.list[Entry]:
        if reply.status_code == HTTPStatus.NOT_FOUND:
            return []
        with self._api.reading(reply) as items:
            return [keys.entry_from_json(item) for item in items]


def _first(entries: list[Entry]) -> Entry | None:
    return next(iter(entries), None)


def _number_params(**given: int | None) -> dict[str, int]:
    """The arguments that are not None. Raises SettingsError for one that Consul cannot hold."""
    params = {}
    for name, number in given.items():
        if number is None:
            continue
        if type(number) is not int or not 0 <= number < _UINT64_LIMIT:
            raise SettingsError(f"{name} must be a whole number from 0 to 2**64 - 1.")
        params[name] = number
    return params
