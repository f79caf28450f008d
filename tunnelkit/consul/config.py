"""Config entries: applied only where they differ from what is there."""

import builtins
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Literal

from tunnelkit.consul import documents
from tunnelkit.consul.documents import Comparison, Document
from tunnelkit.discovery.consul_api import API
from tunnelkit.errors import ConsulError, SettingsError, TunnelError, reworded
from tunnelkit.http.service import UncheckedJSON, diff

KINDS = (
    "proxy-defaults",
    "mesh",
    "service-defaults",
    "sameness-group",
    "jwt-provider",
    "service-resolver",
    "service-splitter",
    "service-router",
    "ingress-gateway",
    "terminating-gateway",
    "service-intentions",
    "exported-services",
    "inline-certificate",
    "file-system-certificate",
    "api-gateway",
    "http-route",
    "tcp-route",
)
"""Each may rely on those before it. Other kinds work too, and come last."""

_TRIES = 5
"""How often a write may lose its compare-and-set. One loss is a race; this many mean a writer that will not stop."""

_NO_SUCH_INDEX = 2**64 - 1
"""The largest index that Consul takes. No entry reaches it, so a compare-and-set with it always fails."""

_NEW_ENTRY_INDEX = 0
"""A compare-and-set with this succeeds only if there is no such entry yet."""

_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR)
"""Consul refuses a bad kind or a bad entry with either of these."""


@dataclass(frozen=True)
class Applied:
    """What `apply` did, or would do."""

    kind: str
    name: str
    action: Literal["created", "updated", "unchanged"]
    diff: str = field(repr=False)
    """A unified diff, with defaults left out. Empty if unchanged."""


class Config:
    """`Consul.config`. It borrows the client's connections, and keeps nothing between calls.

    Entries come back as Consul gives them, in CamelCase, and can be applied as they are.
    """

    def __init__(self, api: API) -> None:
        self._api = api

    async def get(self, kind: str, name: str) -> Document | None:
        """The entry, or None if Consul has no such entry."""
        # A name of None is made empty so that it is refused. Otherwise the path would be that of the whole kind.
        path = documents.path(kind, name or "")
        reply = await self._api.request("GET", path, allow=[HTTPStatus.NOT_FOUND])
        if reply.status_code == HTTPStatus.NOT_FOUND:
            if "config entry not found" not in reply.text.lower():
                raise self._api.foreign(reply)
            return None
        with self._api.reading(reply) as entry:
            return _entry_from_json(entry)

    async def list(self, kind: str | None = None) -> builtins.list[Document]:
        """The entries of one kind, or of all the usual kinds that this Consul has."""
        kinds = KINDS if kind is None else (kind,)
        found = []
        for each in kinds:
            reply = await self._api.request("GET", documents.path(each), allow=_INVALID)
            if reply.is_success:
                with self._api.reading(reply) as entries:
                    found += [_entry_from_json(entry) for entry in entries or ()]
            elif kind is not None or "invalid config entry kind" not in reply.text:
                raise self._api.refusal(reply, f"the listing of {each}")
        return found

    async def delete(self, kind: str, name: str) -> bool:
        """Delete an entry, and return whether there was one."""
        if await self.get(kind, name) is None:
            return False
        await self._api.request("DELETE", documents.path(kind, name))
        return True

    async def apply(self, document: Mapping[str, object], *, dry_run: bool = False) -> Applied:
        """Make an entry exactly this, writing only if it differs. Field names may be snake_case or CamelCase.

        A dry run has the server check the document, but not the rules between entries.
        """
        entry = documents.to_send(document)
        kind = entry["Kind"]
        name = entry["Name"]
        label = _label(entry)
        for _ in range(_TRIES):
            live = await self.get(kind, name)
            comparison = Comparison(live, entry)
            if comparison.same:
                if comparison.pruned:
                    await self._validate(entry)
                return Applied(kind, name, "unchanged", "")

            difference = diff(label, comparison.live, comparison.wanted)
            if live:
                applied = Applied(kind, name, "updated", difference)
                index = live["ModifyIndex"]
            else:
                applied = Applied(kind, name, "created", difference)
                index = _NEW_ENTRY_INDEX
            if dry_run:
                await self._validate(entry)
                return applied
            if await self._put(entry, index):
                await self._confirm(entry)
                return applied
        raise ConsulError(f"{label} was not written: something else keeps changing it. Try again later.", 409)

    async def apply_all(
        self, entries: Iterable[Mapping[str, object]], *, dry_run: bool = False
    ) -> builtins.list[Applied]:
        """Apply several entries in dependency order, after the server has checked each one.

        This is not atomic. If it fails part of the way, the error lists the entries that were written.
        """
        ordered = sorted(map(documents.to_send, entries), key=_dependency_rank)
        _check_distinct(ordered)
        planned = [await self.apply(entry, dry_run=True) for entry in ordered]
        if dry_run:
            return planned

        done = []
        waiting = []
        for entry, applied in zip(ordered, planned, strict=True):
            if applied.action == "unchanged":
                done.append(applied)
            else:
                waiting.append(entry)
        try:
            while waiting:
                waiting = await self._apply_those_that_fit(waiting, done)
        except TunnelError as error:
            if len(planned) == 1:
                raise
            written = ", ".join(f"{each.kind}/{each.name}" for each in done if each.action != "unchanged")
            raise reworded(error, f"{error}\nOther entries written: {written or 'none'}.") from error.__cause__
        return done

    async def _apply_those_that_fit(
        self, entries: builtins.list[Document], done: builtins.list[Applied]
    ) -> builtins.list[Document]:
        """Apply each entry, add its result to `done`, and return those that a rule between entries refused.

        Those may fit in another round: a subset, for one, can be removed only after the route to it has been.
        If all were refused, another round would not help, so the first refusal is raised.
        """
        refused = []
        refusals = []
        for entry in entries:
            try:
                done.append(await self.apply(entry))
            except ConsulError as error:
                if error.status != HTTPStatus.INTERNAL_SERVER_ERROR:
                    raise
                refused.append(entry)
                refusals.append(error)
        if len(refused) == len(entries):
            raise refusals[0]
        return refused

    async def _put(self, entry: Document, index: int) -> bool:
        """Write the entry if the stored one's ModifyIndex is `index`, and return whether it was."""
        # These refusals are let through so that the error can name the entry, which the path does not.
        refusals = (*_INVALID, HTTPStatus.FORBIDDEN)
        reply = await self._api.request("PUT", "/v1/config", params={"cas": index}, json=entry, allow=refusals)
        if not reply.is_success:
            raise self._api.refusal(reply, f"the entry {_label(entry)}")
        return self._api.succeeded(reply)

    async def _validate(self, entry: Document) -> None:
        """Raise ConsulError if the server finds the entry invalid. It is sent as a write that cannot succeed."""
        try:
            await self._put(entry, _NO_SUCH_INDEX)
        except ConsulError as error:
            # Consul checks the fields before the token, so a token that may only read still gets a verdict.
            if error.status != HTTPStatus.FORBIDDEN:
                raise

    async def _confirm(self, entry: Document) -> None:
        """Read back an entry that was just written, and raise ConsulError if Consul stored something else."""
        label = _label(entry)
        try:
            stored = await self.get(entry["Kind"], entry["Name"])
        except TunnelError as error:
            raise reworded(error, f"{label} was written, but not read back. {error}") from error.__cause__
        comparison = Comparison(stored, entry)
        if not comparison.same:
            raise ConsulError(
                f"{label} was written, but Consul holds something else, so every run would write it again. "
                "Change the document (-) to match what is stored (+):\n"
                + diff(label, comparison.wanted, comparison.live).rstrip()
            )


def _entry_from_json(entry: UncheckedJSON) -> Document:
    if not {"Kind", "ModifyIndex"} <= entry.keys():
        raise TypeError
    return dict(entry)


def _dependency_rank(entry: Document) -> int:
    if entry["Kind"] in KINDS:
        return KINDS.index(entry["Kind"])
    return len(KINDS)


def _check_distinct(entries: list[Document]) -> None:
    """Raise SettingsError if two entries have the same kind and name, in any case."""
    seen = set()
    for entry in entries:
        label = _label(entry)
        if label.lower() in seen:
            raise SettingsError(f"{label} is given twice. Keep one.")
        seen.add(label.lower())


def _label(entry: Document) -> str:
    return f"{entry['Kind']}/{entry['Name']}"
