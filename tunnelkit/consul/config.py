"""Config entries: applied only where they differ from what is there."""

import builtins
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tunnelkit.consul import documents
from tunnelkit.consul.api import API
from tunnelkit.consul.documents import Comparison
from tunnelkit.errors import ConsulError, SettingsError, TunnelError
from tunnelkit.http.service import diff, reworded

KINDS = (
    *("proxy-defaults", "mesh", "service-defaults", "sameness-group", "jwt-provider"),
    *("service-resolver", "service-splitter", "service-router"),
    *("ingress-gateway", "terminating-gateway", "service-intentions", "exported-services"),
    *("inline-certificate", "file-system-certificate", "api-gateway", "http-route", "tcp-route"),
)
"""Each may rely on those before it. Other kinds work too, and come last."""

_TRIES = 5
_NO_SUCH_INDEX = 2**64 - 1


@dataclass(frozen=True)
class Applied:
    """What `apply` did, or would do."""

    kind: str
    name: str
    action: Literal["created", "updated", "unchanged"]
    diff: str = field(repr=False)
    """A unified diff, with defaults left out. Empty if unchanged."""


class Config:
    """`Consul.config`. Entries come back as Consul gives them, in CamelCase, and can be applied as they are."""

    def __init__(self, api: API) -> None:
        self._api = api

    async def get(self, kind: str, name: str) -> dict[str, Any] | None:
        reply = await self._api.request("GET", documents.path(kind, name or ""), allow=[404])
        if reply.status_code == 404:
            if "config entry not found" not in reply.text.lower():
                raise self._api.foreign(reply)
            return None
        with self._api.reading(reply) as entry:
            return _entry(entry)

    async def list(self, kind: str | None = None) -> builtins.list[dict[str, Any]]:
        """The entries of one kind, or of all the usual kinds that this Consul has."""
        found = []
        for each in KINDS if kind is None else [kind]:
            reply = await self._api.request("GET", documents.path(each), allow=[400, 500])
            if reply.is_success:
                with self._api.reading(reply) as entries:
                    found += [_entry(entry) for entry in entries or ()]
            elif kind is not None or "invalid config entry kind" not in reply.text:
                raise self._api.refusal(reply, f"the listing of {each}")
        return found

    async def delete(self, kind: str, name: str) -> bool:
        """Returns whether there was such an entry."""
        if await self.get(kind, name) is None:
            return False
        await self._api.request("DELETE", documents.path(kind, name))
        return True

    async def apply(self, document: Mapping[str, Any], *, dry_run: bool = False) -> Applied:
        """Make an entry exactly this, writing only if it differs. Field names may be snake_case or CamelCase.

        A dry run has the server check the document, but not the rules between entries.
        """
        entry = documents.to_send(document)
        kind, name, label = entry["Kind"], entry["Name"], _label(entry)
        for _ in range(_TRIES):
            live = await self.get(kind, name)
            both = Comparison(live, entry)
            same = both.live == both.wanted
            if both.pruned if same else dry_run:
                await self._validate(entry)
            if same:
                return Applied(kind, name, "unchanged", "")
            applied = Applied(kind, name, "updated" if live else "created", diff(label, both.live, both.wanted))
            if dry_run:
                return applied
            if await self._put(entry, live["ModifyIndex"] if live else 0):
                await self._confirm(entry)
                return applied
        raise ConsulError(f"{label} was not written: something else keeps changing it. Try again later.", 409)

    async def apply_all(self, entries: Iterable[Mapping[str, Any]], *, dry_run: bool = False) -> builtins.list[Applied]:
        """Apply several entries in dependency order, after the server has checked each one."""
        waiting = sorted(map(documents.to_send, entries), key=lambda e: (*KINDS, e["Kind"]).index(e["Kind"]))
        seen = set()
        for entry in waiting:
            if _label(entry).lower() in seen:
                raise SettingsError(f"{_label(entry)} is given twice. Keep one.")
            seen.add(_label(entry).lower())
        planned = [await self.apply(entry, dry_run=True) for entry in waiting]
        if dry_run:
            return planned
        done = [applied for applied in planned if applied.action == "unchanged"]
        waiting = [entry for entry, applied in zip(waiting, planned, strict=True) if applied.action != "unchanged"]
        try:
            while waiting:
                waiting = await self._apply_those_that_fit(waiting, done)
        except TunnelError as error:
            written = ", ".join(f"{each.kind}/{each.name}" for each in done if each.action != "unchanged")
            if len(planned) == 1:
                raise
            raise reworded(error, f"{error}\nOther entries written: {written or 'none'}.") from error.__cause__
        return done

    async def _apply_those_that_fit(
        self, entries: builtins.list[dict[str, Any]], done: builtins.list[Applied]
    ) -> builtins.list[dict[str, Any]]:
        """Returns those that a rule between entries refused: a subset can go only after the route to it has."""
        refused = []
        for entry in entries:
            try:
                done.append(await self.apply(entry))
            except ConsulError as error:
                if error.status != 500:
                    raise
                refused.append((entry, error))
        if len(refused) == len(entries):
            raise refused[0][1]
        return [entry for entry, _ in refused]

    async def _put(self, entry: Mapping[str, Any], index: int) -> bool:
        reply = await self._api.request("PUT", "/v1/config", params={"cas": index}, json=entry, allow=[400, 403, 500])
        if not reply.is_success:
            raise self._api.refusal(reply, f"the entry {_label(entry)}")
        return self._api.succeeded(reply)

    async def _validate(self, entry: Mapping[str, Any]) -> None:
        """A write that cannot succeed, but is decoded and checked first."""
        try:
            await self._put(entry, _NO_SUCH_INDEX)
        except ConsulError as error:
            if error.status != 403:  # the fields are checked before the token is, so one that only reads will do
                raise

    async def _confirm(self, entry: Mapping[str, Any]) -> None:
        try:
            both = Comparison(await self.get(entry["Kind"], entry["Name"]), entry)
        except TunnelError as error:
            raise reworded(error, f"{_label(entry)} was written, but not read back. {error}") from error.__cause__
        if both.live != both.wanted:
            raise ConsulError(
                f"{_label(entry)} was written, but Consul holds something else, so every run would write it again. "
                f"Change the document (-) to match what is stored (+):\n"
                + diff(_label(entry), both.wanted, both.live).rstrip()
            )


def _entry(entry: Any) -> dict[str, Any]:
    if not {"Kind", "ModifyIndex"} <= entry.keys():
        raise TypeError
    return dict(entry)


def _label(entry: Mapping[str, Any]) -> str:
    return f"{entry['Kind']}/{entry['Name']}"
