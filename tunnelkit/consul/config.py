"""Consul's config entries, which are written only where they differ from what is stored."""

import builtins
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Literal

from tunnelkit.consul.comparison import DEFAULT_PLACE, Comparison
from tunnelkit.consul.documents import Document, PreparedEntry, config_path, prepare
from tunnelkit.consul.kinds import KINDS, kind_called
from tunnelkit.consul.origins import FromFile, at_field
from tunnelkit.discovery.consul_api import ConsulAPI
from tunnelkit.errors import ConsulError, SettingsError, TunnelError, reworded
from tunnelkit.http.diffs import diff
from tunnelkit.http.rest import UncheckedJSON
from tunnelkit.model.secrets import printable, shown

log = logging.getLogger("tunnelkit.consul")

_TRIES = 5
"""How often a write is tried if its compare-and-set fails. This many failures mean that another writer never rests."""

_NO_SUCH_INDEX = 2**64 - 1
"""The largest index that Consul takes. No entry reaches it, so a compare-and-set with it never writes."""

_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR)
"""The statuses with which Consul refuses a bad kind or a bad entry."""

_BLAMED_FIELD = re.compile(r"""config key "([^"]+)"|'([A-Z][\w.\[\]*-]*)'|\b([A-Z]\w+\[\d+\][\w.\[\]]*)""")
"""The ways in which a refusal names a field: as unknown, as impossible to decode, or as invalid."""


@dataclass(frozen=True)
class Applied:
    """What `apply` did, or would do. The namespace and partition are None unless the document names them."""

    kind: str
    name: str
    action: Literal["created", "updated", "unchanged"]
    diff: str = field(repr=False)
    """A unified diff, with defaults left out and private keys masked. It is empty if the entry is unchanged."""
    namespace: str | None = field(default=None, repr=False)
    partition: str | None = field(default=None, repr=False)


class Config:
    """The config entries, as `Consul.config`. It uses the connections of that client, and raises what it does.

    Entries come back as Consul gives them, in CamelCase, and can be applied as they are.
    """

    def __init__(self, api: ConsulAPI) -> None:
        self._api = api

    async def get(self, kind: str, name: str) -> Document | None:
        """Return the entry, or None if Consul has no such entry."""
        # A name of None is made empty so that it is refused. Otherwise the path would be that of the whole kind.
        return await self._read(config_path(kind, name or ""), self._scope(kind, name))

    async def list(self, kind: str | None = None) -> builtins.list[Document]:
        """Return the entries of one kind, or of all the usual kinds that this Consul has."""
        found = []
        for each in KINDS if kind is None else [kind]:
            reply = await self._api.request("GET", config_path(each), allow=_INVALID)
            if reply.is_success:
                with self._api.reading(reply) as entries:
                    found += [_entry_from_json(entry) for entry in entries or ()]
            elif kind is not None or "invalid config entry kind" not in reply.text:
                raise self._api.refusal(reply, f"the listing of {each}")
        return found

    async def delete(self, kind: str, name: str) -> bool:
        """Delete an entry, and return whether there was one."""
        if existed := await self.get(kind, name) is not None:
            await self._api.request("DELETE", config_path(kind, name), params=self._scope(kind, name))
        return existed

    async def apply(self, document: Mapping[str, object], *, dry_run: bool = False) -> Applied:
        """Make an entry exactly this, writing only if it differs. Field names may be snake_case or CamelCase.

        A dry run has the server check the document, but not the rules between entries.
        """
        return await self._apply(prepare(document), dry_run)

    async def apply_all(
        self, entries: Iterable[Mapping[str, object]], *, dry_run: bool = False
    ) -> builtins.list[Applied]:
        """Apply several entries in dependency order, after the server has checked each one.

        This is not atomic. If it fails part of the way, the error lists the entries that were written.
        """
        ordered = sorted(map(prepare, entries), key=lambda entry: [*KINDS, entry.kind].index(entry.kind))
        self._check_distinct(ordered)
        planned = [await self._apply(entry, dry_run=True) for entry in ordered]
        if dry_run:
            return planned

        waiting = [entry for entry, plan in zip(ordered, planned, strict=True) if plan.action != "unchanged"]
        written: dict[str, Applied] = {}
        try:
            await self._write_all(waiting, written)
        except TunnelError as error:
            others = f"\nOther entries written: {', '.join(written) or 'none'}." if len(ordered) > 1 else ""
            raise reworded(error, f"{error}{others}") from error.__cause__
        return [*(plan for plan in planned if plan.action == "unchanged"), *written.values()]

    async def _write_all(self, waiting: builtins.list[PreparedEntry], written: dict[str, Applied]) -> None:
        """Apply each entry, and add its result to `written` under its label.

        An entry that a rule between entries refuses may fit later: a subset, for one, can be removed only after the
        route to it. So it gets another round, until a round writes nothing and its first refusal is raised.
        """
        while waiting:
            refusals = []
            for entry in waiting:
                try:
                    written[entry.label] = await self._apply(entry, dry_run=False)
                except ConsulError as error:
                    if error.status != HTTPStatus.INTERNAL_SERVER_ERROR:
                        raise
                    refusals.append(error)
            if len(refusals) == len(waiting):
                raise refusals[0]
            waiting = [entry for entry in waiting if entry.label not in written]

    async def _apply(self, entry: PreparedEntry, dry_run: bool) -> Applied:
        unchanged = Applied(entry.kind, entry.name, "unchanged", "", entry.namespace, entry.partition)
        for _ in range(_TRIES):
            live, comparison = await self._compare(entry)
            if comparison.same:
                if comparison.pruned:  # A misspelt field with an empty value would otherwise never reach the server.
                    await self._try_out(entry)
                return unchanged

            difference = diff(entry.label, comparison.live, comparison.wanted)
            applied = replace(unchanged, action="updated" if live else "created", diff=difference)
            if dry_run:
                return unchanged if await self._try_out(entry) and live else applied
            # A compare-and-set with the index 0 succeeds only if there is no such entry yet.
            index = live["ModifyIndex"] if live else 0
            if await self._put(entry, index):
                return applied if await self._confirm(entry, index) else unchanged
        raise ConsulError(f"{entry.label} was not written: something else keeps changing it. Try again later.", 409)

    async def _compare(self, entry: PreparedEntry) -> tuple[Document | None, Comparison]:
        scope = self._scope_of(entry)
        try:
            live = await self._read(config_path(entry.kind, entry.name), scope)
        except ConsulError as error:
            raise reworded(error, f"{at_field(entry.given)}{error}") from error.__cause__
        places = {"namespace": scope.get("ns", ""), "partition": scope.get("partition", "")}
        return live, Comparison(entry.kind, live, entry.body, places)

    async def _read(self, path: str, scope: Mapping[str, str]) -> Document | None:
        reply = await self._api.request("GET", path, params=scope, allow=[HTTPStatus.NOT_FOUND])
        if self._api.is_missing(reply, "config entry not found"):
            return None
        with self._api.reading(reply) as entry:
            return _entry_from_json(entry)

    async def _put(self, entry: PreparedEntry, index: int) -> bool:
        """Write the entry if the stored one's ModifyIndex is `index`, and return whether Consul now holds it."""
        # These refusals are let through so that the error can name the entry and its line, which the path does not.
        refusals = (*_INVALID, HTTPStatus.FORBIDDEN)
        params = {**self._scope_of(entry), "cas": str(index)}
        reply = await self._api.request("PUT", "/v1/config", params=params, json=entry.body, allow=refusals)
        if reply.is_success:
            return self._api.succeeded(reply)
        if reply.status_code == HTTPStatus.FORBIDDEN and index == _NO_SUCH_INDEX:
            # Consul checks the fields before the token. So the entry is valid, and a dry run needs no right to write.
            return False
        error = self._api.refusal(reply, f"the entry {entry.label}")
        blamed = _BLAMED_FIELD.search(str(error))
        raise reworded(error, at_field(entry.given, "".join(blamed.groups("")) if blamed else "") + str(error))

    async def _try_out(self, entry: PreparedEntry) -> bool:
        """Send a write that cannot change anything. Raises ConsulError if the server finds the entry invalid.

        Returns True if the server says that it holds this already. Newer servers look at that before the index.
        """
        return await self._put(entry, _NO_SUCH_INDEX)

    async def _confirm(self, entry: PreparedEntry, old_index: int) -> bool:
        """Read back an entry that was just sent, and warn if every run would write it. Returns whether it changed."""
        try:
            stored, comparison = await self._compare(entry)
            if comparison.same:
                return True
            if stored and await self._try_out(entry):
                return bool(stored["ModifyIndex"] != old_index)
        except TunnelError as error:
            raise reworded(error, f"{entry.label} was written, but not read back. {error}") from error.__cause__
        if stored is None or stored["ModifyIndex"] == old_index:
            # Only the primary datacenter is written to, and the others copy from it.
            log.warning("%s was written, but this datacenter does not show that yet.", entry.label)
        else:
            log.warning(
                "%s%s was written, but Consul stores %s differently, so it will be rewritten on every run. "
                "To stop that, make the document match what `config get` prints.",
                at_field(entry.given),
                entry.label,
                printable(", ".join(comparison.differing_fields())),
            )
        return True

    def _scope(self, kind: str, name: str) -> dict[str, str]:
        """Return the URL parameters that say where an entry of this kind and name is."""
        scope = self._api.params
        fixed = {"partition": name, "ns": DEFAULT_PLACE} if kind_called(kind).named_after_partition else {}
        # A parameter is set only if it must be, because a Consul without partitions and namespaces refuses it.
        return scope | {key: place for key, place in fixed.items() if scope.get(key, DEFAULT_PLACE) != place}

    def _scope_of(self, entry: PreparedEntry) -> dict[str, str]:
        """Return the URL parameters for a document. As in Consul, a place that it names beats the client's setting."""
        named = {"ns": entry.namespace, "partition": entry.partition}
        return self._scope(entry.kind, entry.name) | {key: value for key, value in named.items() if value}

    def _check_distinct(self, entries: builtins.list[PreparedEntry]) -> None:
        """Raise SettingsError if two entries have the same place, kind and name, in any case."""
        seen: dict[str, PreparedEntry] = {}
        for entry in entries:
            places = [self._scope_of(entry).get(key, DEFAULT_PLACE) for key in ("partition", "ns")]
            first = seen.setdefault("/".join([*places, entry.kind, entry.name]).lower(), entry)
            if first is not entry:
                other = f" The other is in {shown(first.given.file)}." if isinstance(first.given, FromFile) else ""
                raise SettingsError(f"{at_field(entry.given)}{entry.label} is given twice.{other} Keep one.")


def _entry_from_json(entry: UncheckedJSON) -> Document:
    """Return a stored entry. It raises LookupError or TypeError unless it has the fields that we rely on."""
    return {**entry, "Kind": entry["Kind"], "ModifyIndex": entry["ModifyIndex"]}
