"""The key-value store."""

import asyncio
import builtins
import logging
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Literal, overload
from urllib.parse import quote

import httpx2

from tunnelkit.consul import keys, sync
from tunnelkit.consul.api import API
from tunnelkit.consul.keys import Entry
from tunnelkit.errors import ConsulError, GatewayError, SettingsError, TargetError
from tunnelkit.http.service import Params

log = logging.getLogger("tunnelkit.consul")

_WAIT = 60
_PACE = 0.1
_BURST = 5
_MAX_BACKOFF = 5.0


class KV:
    """`Consul.kv`. A prefix is always a folder: `a` means `a/`, and never matches `ab/`."""

    def __init__(self, api: API) -> None:
        self._api = api

    async def get(self, key: str) -> Entry | None:
        return next(iter(self._entries(await self._read(keys.checked(key), {}))), None)

    async def put(self, key: str, value: bytes | str, *, cas: int | None = None, flags: int = 0) -> bool:
        """Returns False, having written nothing, if `cas` is not the key's modify_index. 0 means that it is new."""
        path, params = f"/v1/kv/{keys.in_url(key)}", _numbers(cas=cas, flags=flags or None)
        reply = await self._api.request("PUT", path, params=params, content=keys.as_bytes(key, value))
        return self._api.succeeded(reply)

    async def delete(self, key: str, *, cas: int | None = None, recurse: bool = False) -> bool:
        """Delete a key or, with `recurse`, a prefix. A missing one is no error. Returns False only if `cas` fails."""
        params: Params = _numbers(cas=cas)
        if recurse:
            key, params = keys.folder(key), {"recurse": ""}
            if not key:
                raise SettingsError("Refusing to delete the root, which is every key in Consul. Name a prefix.")
            if cas is not None:
                raise SettingsError("cas is for one key, so it cannot go with recurse.")
        return self._api.succeeded(await self._api.request("DELETE", f"/v1/kv/{keys.in_url(key)}", params=params))

    async def list(self, prefix: str = "") -> builtins.list[Entry]:
        """Every entry under a prefix, at any depth, in the order of their keys."""
        return self._entries(await self._read(keys.folder(prefix), {"recurse": ""}))

    async def sync(
        self, prefix: str, mapping: Mapping[str, bytes | str], *, allow_empty: bool = False, dry_run: bool = False
    ) -> sync.Changes:
        """Make the keys under `prefix` exactly those of `mapping`, whose keys are relative to it.

        A change that fits in one transaction is atomic. A larger one writes before it deletes, and if it fails, the
        error says how far it got and another run finishes it. An empty mapping takes `allow_empty`.
        """
        prefix = keys.folder(prefix)
        wanted = sync.wanted(prefix, mapping, allow_empty)
        reply = await self._read(prefix, {"recurse": "", "consistent": ""})
        if reply.headers.get("X-Consul-Results-Filtered-By-ACLs") == "true":
            raise ConsulError(f"The token may not read all of {prefix}, so cannot make it match. Nothing was changed.")
        live = {entry.key: entry for entry in self._entries(reply)}
        if not live and not wanted:
            await self.get(prefix)  # a prefix that the token may not read looks empty; this says so
        changes = sync.plan(live, wanted)
        if not dry_run:
            await sync.carry_out(self._api, prefix, changes)
        return changes

    @overload
    def watch(self, key: str, *, recurse: Literal[False] = False) -> AsyncGenerator[Entry | None, None]: ...
    @overload
    def watch(self, key: str, *, recurse: Literal[True]) -> AsyncGenerator[builtins.list[Entry], None]: ...

    async def watch(self, key: str, *, recurse: bool = False) -> AsyncGenerator[object, None]:
        """What `get` (or with `recurse`, `list`) gives: now, and then whenever that changes.

        After the first answer it outlasts any outage of the link or the agent, and then gives the latest state.
        """
        key, params = (keys.folder(key), {"recurse": ""}) if recurse else (keys.checked(key), {})
        last, index, backoff, due = None, 0, 0.0, 0.0
        while True:
            due = max(due + _PACE, time.monotonic() - _BURST * _PACE)
            await asyncio.sleep(max(backoff, due - time.monotonic()))
            try:
                reply = await self._read(key, {**params, "index": index, "wait": f"{_WAIT}s"}, _WAIT * 17 / 16)
            except (GatewayError, TargetError, ConsulError) as error:
                if last is None or not self._may_pass(error):
                    raise
                if not backoff:
                    log.warning("%s Still watching.", error)
                # A restarted agent may count from the start, and would sit on an index that is ahead of its own.
                index, backoff = 0, min(2 * backoff or _PACE, _MAX_BACKOFF)
                continue
            entries, latest = self._entries(reply), int(reply.headers["X-Consul-Index"])
            index, backoff = 0 if latest < index else max(latest, 1), 0.0
            if entries != last:
                last = entries
                yield [*entries] if recurse else next(iter(entries), None)

    def _may_pass(self, error: Exception) -> bool:
        if self._api.closed or self._api.tunnel.status().state in ("closed", "failed"):
            return False
        status = getattr(error, "status", None)
        return status is None or status == 429 or status >= 500

    async def _read(self, key: str, params: Params, wait: float = 0) -> httpx2.Response:
        reply = await self._api.request("GET", f"/v1/kv/{quote(key)}", params=params, allow=[404], wait=wait)
        if not reply.headers.get("X-Consul-Index", "").isdecimal():  # any other server's 404 would mean "no keys"
            raise self._api.foreign(reply)
        return reply

    def _entries(self, reply: httpx2.Response) -> builtins.list[Entry]:
        if reply.status_code == 404:
            return []
        with self._api.reading(reply) as items:
            return [Entry._from_json(item) for item in items]


def _numbers(**given: int | None) -> dict[str, int]:
    for name, number in given.items():
        if number is not None and not (type(number) is int and 0 <= number < 2**64):
            raise SettingsError(f"{name} must be a whole number from 0 to 2**64 - 1.")
    return {name: number for name, number in given.items() if number is not None}
