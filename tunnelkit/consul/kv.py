"""Consul's key-value store."""

import asyncio
import builtins
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from typing import Literal, overload
from urllib.parse import unquote

import httpx2

from tunnelkit.api.tunnel import Tunnel
from tunnelkit.consul import sync
from tunnelkit.consul.keys import Entry, as_bytes, checked, entry_from_json, folder, kv_path
from tunnelkit.consul.patterns import LEFTOVERS, SECRET_NAMES, KeyPatterns
from tunnelkit.discovery.consul_api import ConsulAPI
from tunnelkit.discovery.watch import Watches
from tunnelkit.errors import ConsulError, SettingsError, TunnelError

log = logging.getLogger("tunnelkit.consul")

_MAX_BLOCKING = 50
"""How many of a client's watches may each hold a connection open. The rest poll, so that other calls find one free.

An agent takes 200 connections from one gateway, and after an outage it still counts those of the lost link for a while.
"""


class KV:
    """The key-value store, as `Consul.kv`. It uses the connections of that client, and raises what it does.

    A prefix is always a folder: `a` means `a/`, and never matches `ab/`.
    """

    def __init__(self, api: ConsulAPI, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        self._api = api
        self._watches = Watches(api, _MAX_BLOCKING)

    async def get(self, key: str) -> Entry | None:
        """Return the key's entry, or None if there is no such key."""
        return next(iter(self._entries(await self._api.query(kv_path(checked(key)), {}))), None)

    async def put(self, key: str, value: bytes | str, *, cas: int | None = None, flags: int = 0) -> bool:
        """Set a key, and return True.

        With `cas`, it writes nothing and returns False unless that is the key's modify_index, or 0 for a new key.
        """
        params = _number_params(cas=cas, flags=flags or None)
        reply = await self._api.request("PUT", kv_path(checked(key)), params=params, content=as_bytes(key, value))
        return self._api.succeeded(reply)

    async def delete(self, key: str, *, cas: int | None = None, recurse: bool = False) -> bool:
        """Delete a key or, with `recurse`, a prefix. A missing one is no error. Returns False only if `cas` fails."""
        key = folder(key) if recurse else checked(key)
        if not key:
            raise SettingsError("Refusing to delete the root, which is every key in Consul. Name a prefix.")
        if recurse and cas is not None:
            raise SettingsError("cas is for one key, so it cannot go with recurse.")
        params = {"recurse": ""} if recurse else _number_params(cas=cas)
        return self._api.succeeded(await self._api.request("DELETE", kv_path(key), params=params))

    async def list(self, prefix: str = "") -> builtins.list[Entry]:
        """Return every entry under a prefix, at any depth, in the order of their keys."""
        return self._entries(await self._api.query(kv_path(folder(prefix)), {"recurse": ""}))

    async def sync(
        self,
        prefix: str,
        mapping: Mapping[str, bytes | str],
        *,
        exclude: Iterable[str] = (),
        allow_empty: bool = False,
        dry_run: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> sync.Changes:
        """Make the keys under `prefix` exactly those of `mapping`, whose keys are relative to it.

        A change that fits in one transaction is atomic. A larger one writes before it deletes, and if it fails, the
        error says how far it got and another run finishes it. An empty mapping takes `allow_empty`.

        A key that fits `exclude`, which holds patterns in gitignore's syntax, is neither written nor deleted.
        `progress` is called after each request with the number of changes that are done, and that of all.
        """
        prefix = folder(prefix)
        excluded = KeyPatterns(exclude)
        wanted = _wanted_values(prefix, mapping, excluded, allow_empty)
        if "*" in (self._api.params.get("ns"), self._api.params.get("partition")):
            raise SettingsError("A sync is for one namespace and partition, so neither can be *.")
        reply = await self._api.query(kv_path(prefix), {"recurse": "", "consistent": ""})
        if reply.headers.get("X-Consul-Results-Filtered-By-ACLs") == "true":
            raise ConsulError(f"The token may not read all of {prefix}, so cannot make it match. Nothing was changed.")
        live = {each.key: each for each in self._entries(reply) if not excluded.covers(each.key.removeprefix(prefix))}
        if not live and not wanted:
            # A prefix that the token may not read is listed as empty. Reading it as one key raises the refusal.
            await self.get(prefix)
        steps = sync.plan(live, wanted)
        _warn_of_odd_names(prefix, [step.key.removeprefix(prefix) for step in steps if step.new is not None])
        if not dry_run:
            await sync.carry_out(self._api, prefix, steps, progress)
        return sync.summarise(steps)

    @overload
    def watch(self, key: str, *, recurse: Literal[False] = False) -> AsyncGenerator[Entry | None, None]:
        """Watch one key."""

    @overload
    def watch(self, key: str, *, recurse: Literal[True]) -> AsyncGenerator[builtins.list[Entry], None]:
        """Watch a prefix."""

    async def watch(self, key: str, *, recurse: bool = False) -> AsyncGenerator[object, None]:
        """Yield what `get` (or with `recurse`, `list`) returns: at once, and then whenever that changes.

        After the first answer it outlasts any outage of the link or the agent, and then gives the latest state.
        It raises if the tunnel or the client is closed, or if Consul rejects the query.
        """
        path, params = (kv_path(folder(key)), {"recurse": ""}) if recurse else (kv_path(checked(key)), {})
        reported = None
        is_failing = False
        first_answer_wanted = asyncio.Event()
        first_answer_wanted.set()
        async with contextlib.aclosing(self._watches.follow(path, params, first_answer_wanted)) as outcomes:
            async for result, _ in outcomes:
                if isinstance(result, TunnelError):
                    if reported is None or not self._is_temporary(result):
                        raise result
                    if not is_failing:
                        log.warning("%s Still watching.", result)
                elif (entries := self._entries(result)) != reported:
                    reported = entries
                    # The caller gets a copy of the list, so that changing it cannot affect the next comparison.
                    yield entries.copy() if recurse else next(iter(entries), None)
                is_failing = isinstance(result, TunnelError)

    def _is_temporary(self, error: TunnelError) -> bool:
        """Whether the query that failed with this error may yet succeed if it is repeated."""
        if self._api.closed or self._tunnel.status().state in ("closed", "failed"):
            return False
        status = error.status if isinstance(error, ConsulError) else None
        return status is None or status == httpx2.codes.TOO_MANY_REQUESTS or httpx2.codes.is_server_error(status)

    def _entries(self, reply: httpx2.Response) -> builtins.list[Entry]:
        if reply.status_code == httpx2.codes.NOT_FOUND:
            return []
        with self._api.reading(reply) as items:
            return [entry_from_json(item) for item in items]


def _wanted_values(
    prefix: str, mapping: Mapping[str, bytes | str], excluded: KeyPatterns, allow_empty: bool
) -> dict[str, bytes]:
    """Return a sync's mapping with whole keys and no excluded ones. Raises SettingsError for one that is unfit."""
    if not prefix:
        raise SettingsError("Refusing to sync the root, as that would delete every other key in Consul. Name a prefix.")
    if not isinstance(mapping, Mapping):
        raise SettingsError(f"sync takes a mapping of keys to values, not {type(mapping).__name__}.")
    # Each key is checked a second time for its length, to which the prefix adds.
    wanted = {
        checked(prefix + checked(key)): as_bytes(key, value)
        for key, value in mapping.items()
        if not (isinstance(key, str) and excluded.covers(key))
    }
    if not wanted and not allow_empty:
        raise SettingsError(
            f"There is nothing to sync, so every key under {prefix} would be deleted. "
            "If that is meant, add --allow-empty (allow_empty=True in Python)."
        )
    return wanted


def _warn_of_odd_names(prefix: str, keys: list[str]) -> None:
    """Warn of the relative keys that a sync is about to write, and that the caller may not have meant to send."""
    strays = [key for key in keys if SECRET_NAMES.covers(key.lower()) or LEFTOVERS.covers(key.lower())]
    unreadable = [key for key in keys if key != key.strip() or ".." in unquote(key).split("/")]
    for found, doubt in (
        (strays, "Such a name suggests a secret or an editor's leftover"),
        (unreadable, "Newer versions of Consul refuse to look up a key with a space at either end, or an encoded '..'"),
    ):
        if found:
            log.warning("This sync writes %d key(s) such as %r. %s.", len(found), prefix + found[0], doubt)


def _number_params(**given: int | None) -> dict[str, str]:
    """Return the arguments that are not None. Raises SettingsError for one that Consul cannot hold."""
    for name, number in given.items():
        if number is not None and (type(number) is not int or not 0 <= number < 2**64):
            raise SettingsError(f"{name} must be a whole number from 0 to 2**64 - 1.")
    return {name: str(number) for name, number in given.items() if number is not None}
