"""Making a prefix match a mapping: the plan, and the transactions that carry it out.

Every operation names the index that was read, so another writer's change is never overwritten unseen.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tunnelkit.config.secrets import printable
from tunnelkit.consul import keys
from tunnelkit.consul.api import API
from tunnelkit.consul.keys import Entry
from tunnelkit.errors import ConsulError, SettingsError, TunnelError
from tunnelkit.http.service import diff, reworded
from tunnelkit.http.transport import UNKNOWN_OUTCOME

MAX_OPERATIONS = 64
MAX_TRANSACTION = 512 * 1024

_RACE = "Something else is writing there."


@dataclass(frozen=True)
class _Step:
    key: str
    old: Entry | None
    new: bytes | None

    @property
    def guard(self) -> tuple[int, int]:
        """The index to compare with, and the flags to keep."""
        return (self.old.modify_index, self.old.flags) if self.old else (0, 0)

    def encode(self) -> bytes:
        index, flags = self.guard
        operation = {"Verb": "delete-cas", "Key": self.key, "Index": index}
        if self.new is not None:
            operation |= {"Verb": "cas", "Value": base64.b64encode(self.new).decode(), "Flags": flags}
        return json.dumps({"KV": operation}, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Changes:
    """What a sync did, or would do, as sorted lists of whole keys. It is false if that is nothing."""

    created: list[str]
    updated: list[str]
    deleted: list[str]
    _steps: list[_Step] = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self._steps)

    @property
    def diff(self) -> str:
        """The same as a unified diff. It shows the values."""
        parts = []
        for step in sorted(self._steps, key=lambda step: step.key):
            old, new = _as_text(step.old.value if step.old else None), _as_text(step.new)
            parts.append(diff(step.key, old, new if new != old else f"{new}(with other content)\n"))
        return "".join(parts)


def wanted(prefix: str, mapping: Mapping[str, bytes | str], allow_empty: bool) -> dict[str, bytes]:
    """The mapping with whole keys, checked before anything is sent."""
    if not prefix:
        raise SettingsError("Refusing to sync the root, as that would delete every other key in Consul. Name a prefix.")
    if not isinstance(mapping, Mapping):
        raise SettingsError(f"sync takes a mapping of keys to values, not {type(mapping).__name__}.")
    if not mapping and not allow_empty:
        raise SettingsError(
            f"There is nothing to sync, so every key under {prefix} would be deleted. "
            "If that is meant, add --allow-empty (allow_empty=True in Python)."
        )
    return {keys.checked(prefix + keys.checked(key)): keys.as_bytes(key, value) for key, value in mapping.items()}


def plan(live: Mapping[str, Entry], wanted: Mapping[str, bytes]) -> Changes:
    created, deleted = sorted(wanted.keys() - live.keys()), sorted(live.keys() - wanted.keys())
    updated = sorted(key for key in wanted.keys() & live.keys() if wanted[key] != live[key].value)
    steps = [_Step(key, live.get(key), wanted.get(key)) for key in (*sorted(created + updated), *deleted)]
    return Changes(created, updated, deleted, steps)


async def carry_out(api: API, prefix: str, changes: Changes) -> None:
    done: list[_Step] = []
    for steps, body in _batches(changes._steps):
        try:
            await (_put(api, steps[0]) if body is None else _transact(api, body))
        except TunnelError as error:
            unsure = len(steps) if UNKNOWN_OUTCOME in str(error) else 0
            progress = _progress(changes, done, unsure)
            raise reworded(error, f"The sync of {prefix} stopped. {error}\n{progress}") from error.__cause__
        done += steps


def _batches(steps: list[_Step]) -> Iterator[tuple[list[_Step], bytes | None]]:
    """Each transaction's steps and body. A value that fits in none comes alone, with no body."""
    encoded = [(step, step.encode()) for step in steps]
    alone = [step for step, operation in encoded if len(operation) + 2 > MAX_TRANSACTION]
    # Largest first: if the agent's limit refuses any value, it does so before anything has changed.
    for step in sorted(alone, key=lambda step: -len(step.new or b"")):
        yield [step], None
    batch: list[_Step] = []
    body = bytearray()
    for step, operation in encoded:
        if len(operation) + 2 <= MAX_TRANSACTION:
            if len(batch) == MAX_OPERATIONS or len(body) + len(operation) + 2 > MAX_TRANSACTION:
                yield batch, b"[" + body[1:] + b"]"
                batch, body = [], bytearray()
            batch.append(step)
            body += b"," + operation
    if batch:
        yield batch, b"[" + body[1:] + b"]"


async def _put(api: API, step: _Step) -> None:
    params = dict(zip(("cas", "flags"), step.guard, strict=True))
    if not api.succeeded(await api.request("PUT", f"/v1/kv/{keys.in_url(step.key)}", params=params, content=step.new)):
        raise ConsulError(f"The key {step.key} changed after it was read. {_RACE}", 409)


async def _transact(api: API, body: bytes) -> None:
    reply = await api.request("PUT", "/v1/txn", content=body, allow=[409])
    with api.reading(reply) as outcome:
        if problems := [printable(problem["What"]) for problem in outcome["Errors"] or ()]:
            more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
            advice = _RACE if "stale" in problems[0] else "Check that the token may write there."
            raise ConsulError(f"Consul refused a transaction: {problems[0]}{more}. {advice}", reply.status_code)


def _progress(changes: Changes, done: list[_Step], unsure: int) -> str:
    if not done and not unsure:
        return "Nothing was changed."
    written, last = sum(step.new is not None for step in done), f", up to {done[-1].key!r}" if done else ""
    return (
        f"Done: {written} of {len(changes.created) + len(changes.updated)} writes and "
        f"{len(done) - written} of {len(changes.deleted)} deletions{last}"
        f"{f'; perhaps also the next {unsure}' if unsure else ''}. Run it again to finish."
    )


def _as_text(value: bytes | None) -> str | None:
    if value is None:
        return None
    try:
        if b"\0" not in value:
            return value.decode()
    except UnicodeError:
        pass
    return f"(binary, {len(value)} bytes)\n"
