"""The key-value store."""

import asyncio
import builtins
import contextlib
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
from tunnelkit.discovery.consul_api import ConsulAPI
from tunnelkit.discovery.watch import Watches
from tunnelkit.errors import ConsulError, SettingsError, TunnelError
from tunnelkit.http.service import Params

if TYPE_CHECKING:
    from tunnelkit.api.tunnel import Tunnel

log = logging.getLogger("tunnelkit.consul")

_MAX_BLOCKING = 100
"""Watches of one client that hold a connection each. The client's other connections stay free for other calls."""

_UINT64_LIMIT = 2**64
"""Consul keeps indexes and flags as unsigned 64-bit numbers."""


class KV:
    """`Consul.kv`. It borrows the client's connections, and owns its watches' share of them.

    A prefix is always a folder: `a` means `a/`, and never matches `ab/`.
    """

    def __init__(self, api: ConsulAPI, tunnel: "Tunnel | None" = None) -> None:
        self._tunnel = tunnel
        self._api = api
        self._watches = Watches(api, _MAX_BLOCKING)

    async def get(self, key: str) -> Entry | None:
        """The key's entry, or None if there is no such key."""
        reply = await self._api.query(_path(keys.checked(key)), {})
        return _first(self._entries(reply))

    async def put(self, key: str, value: bytes | str, *, cas: int | None = None, flags: int = 0) -> bool:
        """Returns False, having written nothing, if `cas` is not the key's modify_index. 0 means that it is new."""
        path = _path(keys.checked(key))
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
        reply = await self._api.request("DELETE", _path(keys.checked(key)), params=params)
        return self._api.succeeded(reply)

    async def list(self, prefix: str = "") -> builtins.list[Entry]:
        """Every entry under a prefix, at any depth, in the order of their keys."""
        reply = await self._api.query(_path(keys.folder(prefix)), {"recurse": ""})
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
        reply = await self._api.query(_path(prefix), {"recurse": "", "consistent": ""})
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
        is_failing = False
        first_answer_wanted = asyncio.Event()
        first_answer_wanted.set()
        async with contextlib.aclosing(self._watches.follow(_path(key), params, first_answer_wanted)) as outcomes:
            async for result, _ in outcomes:
                if isinstance(result, TunnelError):
                    if reported is None or not self._is_temporary(result):
                        raise result
                    if not is_failing:
                        log.warning("%s Still watching.", result)
                elif (entries := self._entries(result)) != reported:
                    reported = entries
                    # The caller gets a copy of the list, so that changing it cannot affect the next comparison.
                    yield entries.copy() if recurse else _first(entries)
                is_failing = isinstance(result, TunnelError)

    def _is_temporary(self, error: Exception) -> bool:
        """Whether the query that failed with this error may yet succeed if it is repeated."""
        if self._api.closed or (self._tunnel and self._tunnel.status().state in ("closed", "failed")):
            return False
        if not isinstance(error, ConsulError) or error.status is None:
            return True
        return error.status == HTTPStatus.TOO_MANY_REQUESTS or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR

    def _entries(self, reply: httpx2.Response) -> builtins.list[Entry]:
        if reply.status_code == HTTPStatus.NOT_FOUND:
            return []
        with self._api.reading(reply) as items:
            return [keys.entry_from_json(item) for item in items]


def _path(checked_key: str) -> str:
    return f"/v1/kv/{quote(checked_key)}"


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
