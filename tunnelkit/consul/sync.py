"""Making a prefix match a mapping: the plan, and the transactions that carry it out.

Every operation names the index that was read, so another writer's change is never overwritten unseen.
"""

import base64
import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from tunnelkit.consul import keys
from tunnelkit.consul.exclusions import Exclusions
from tunnelkit.consul.keys import Entry
from tunnelkit.discovery.consul_api import ConsulAPI
from tunnelkit.errors import ConsulError, SettingsError, TunnelError, reworded
from tunnelkit.http.diffs import diff
from tunnelkit.http.transport import is_outcome_unknown
from tunnelkit.model.secrets import printable

MAX_OPERATIONS = 64
"""The most that Consul takes in one transaction before 1.14. Later versions take more."""

MAX_TRANSACTION = 512 * 1024
"""Consul's limit on the encoded body of a transaction, in bytes."""

_SCOPE_FIELDS = {"ns": "Namespace", "partition": "Partition"}
"""A transaction ignores these parameters of its URL, and takes both only from each operation."""

_RACE = "Something else is writing there."


@dataclass(frozen=True)
class Step:
    """The change to one key. `old` is None if the key is created, and `new` is None if it is deleted."""

    key: str
    old: Entry | None
    new: bytes | None

    @property
    def index(self) -> int:
        """The index that the key must still have. To Consul, 0 means that it must not exist."""
        return self.old.modify_index if self.old else 0

    @property
    def flags(self) -> int:
        """The flags to write, so that an update keeps those that the key had."""
        return self.old.flags if self.old else 0

    def encode(self, scope: Mapping[str, str]) -> bytes:
        """The step as one operation of a transaction, in the namespace and partition of the client's parameters."""
        operation = {"Verb": "delete-cas", "Key": self.key, "Index": self.index}
        operation |= {name: scope[parameter] for parameter, name in _SCOPE_FIELDS.items() if parameter in scope}
        if self.new is not None:
            operation |= {"Verb": "cas", "Value": base64.b64encode(self.new).decode(), "Flags": self.flags}
        return json.dumps({"KV": operation}, separators=(",", ":")).encode()


class Batch(NamedTuple):
    """The steps of one request, and the transaction's body. With no body, it is one value that fits in none."""

    steps: list[Step]
    body: bytes | None


@dataclass(frozen=True)
class Changes:
    """What a sync did, or would do, as sorted lists of whole keys. It is false if that is nothing."""

    created: list[str]
    updated: list[str]
    deleted: list[str]
    _steps: list[Step] = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self._steps)

    @property
    def diff(self) -> str:
        """The same as a unified diff. It shows the values."""
        parts = []
        for step in sorted(self._steps, key=lambda step: step.key):
            old = _as_text(step.old.value if step.old else None)
            new = _as_text(step.new)
            if new == old:
                # Two binary values of one length are described alike, and the change would not show.
                new = f"{new}(with other content)\n"
            parts.append(diff(step.key, old, new))
        return "".join(parts)


def wanted(
    prefix: str, mapping: Mapping[str, bytes | str], exclusions: Exclusions, allow_empty: bool
) -> dict[str, bytes]:
    """The mapping with whole keys and no excluded ones, checked before anything is sent. Raises SettingsError."""
    if not prefix:
        raise SettingsError("Refusing to sync the root, as that would delete every other key in Consul. Name a prefix.")
    if not isinstance(mapping, Mapping):
        raise SettingsError(f"sync takes a mapping of keys to values, not {type(mapping).__name__}.")
    mapping = {key: value for key, value in mapping.items() if not (isinstance(key, str) and exclusions.covers(key))}
    if not mapping and not allow_empty:
        raise SettingsError(
            f"There is nothing to sync, so every key under {prefix} would be deleted. "
            "If that is meant, add --allow-empty (allow_empty=True in Python)."
        )
    values = {}
    for key, value in mapping.items():
        # The second check is for the length, to which the prefix adds.
        whole_key = keys.checked(prefix + keys.checked(key))
        values[whole_key] = keys.as_bytes(key, value)
    return values


def plan(live: Mapping[str, Entry], wanted: Mapping[str, bytes]) -> list[Step]:
    """The steps from `live` to `wanted`: the writes and then the deletions, each in the order of their keys."""
    steps = []
    for key in sorted(wanted):
        old = live.get(key)
        if old is None or old.value != wanted[key]:
            steps.append(Step(key, old, wanted[key]))
    for key in sorted(live.keys() - wanted.keys()):
        steps.append(Step(key, live[key], None))
    return steps


def summarise(steps: list[Step]) -> Changes:
    """What the caller is told of a plan."""
    created = []
    updated = []
    deleted = []
    for step in steps:
        if step.old is None:
            created.append(step.key)
        elif step.new is None:
            deleted.append(step.key)
        else:
            updated.append(step.key)
    return Changes(created, updated, deleted, steps)


async def carry_out(
    api: ConsulAPI, prefix: str, steps: list[Step], progress: Callable[[int, int], object] | None
) -> None:
    """Send a plan, one batch at a time. The first failure stops it, and is raised with how far it got."""
    done: list[Step] = []
    for batch in batches(steps, api.params):
        try:
            if batch.body is None:
                await _put(api, batch.steps[0])
            else:
                await _transact(api, batch.body)
        except TunnelError as error:
            unsure = 0
            if is_outcome_unknown(error.__cause__):
                unsure = len(batch.steps)
            how_far = _how_far(steps, done, unsure)
            raise reworded(error, f"The sync of {prefix} stopped. {error}\n{how_far}") from error.__cause__
        done += batch.steps
        if progress:
            progress(len(done), len(steps))


def batches(steps: list[Step], scope: Mapping[str, str]) -> Iterator[Batch]:
    """Split a plan into requests within Consul's limits. Values that fit in no transaction come first."""
    oversized = []
    fitting = []
    for step in steps:
        operation = step.encode(scope)
        if _fits([], operation):
            fitting.append((step, operation))
        else:
            oversized.append(step)

    # The largest goes first, so that if the agent's limit refuses any value, it does so before anything has changed.
    for step in sorted(oversized, key=lambda step: len(step.new or b""), reverse=True):
        yield Batch([step], None)

    gathered: list[Step] = []
    operations: list[bytes] = []
    for step, operation in fitting:
        if not _fits(operations, operation):
            yield Batch(gathered, _transaction(operations))
            gathered = []
            operations = []
        gathered.append(step)
        operations.append(operation)
    if gathered:
        yield Batch(gathered, _transaction(operations))


def _fits(operations: list[bytes], another: bytes) -> bool:
    """Whether a transaction of these operations has room for another."""
    commas = len(operations)
    size = len(b"[]") + commas + sum(map(len, operations)) + len(another)
    return len(operations) < MAX_OPERATIONS and size <= MAX_TRANSACTION


def _transaction(operations: list[bytes]) -> bytes:
    return b"[" + b",".join(operations) + b"]"


async def _put(api: ConsulAPI, step: Step) -> None:
    params = {"cas": step.index, "flags": step.flags}
    reply = await api.request("PUT", f"/v1/kv/{keys.in_url(step.key)}", params=params, content=step.new)
    if not api.succeeded(reply):
        raise ConsulError(f"The key {step.key} changed after it was read. {_RACE}", 409)


async def _transact(api: ConsulAPI, body: bytes) -> None:
    """Send one transaction. If Consul refuses any of it, none of it is applied, and ConsulError is raised."""
    reply = await api.request("PUT", "/v1/txn", content=body, allow=[HTTPStatus.CONFLICT])
    with api.reading(reply) as outcome:
        problems = [printable(problem["What"]) for problem in outcome["Errors"] or ()]
    if not problems:
        return
    summary = problems[0]
    if len(problems) > 1:
        summary += f" (and {len(problems) - 1} more)"
    # Consul gives a lost race and a missing permission the same status, so only its words tell them apart.
    advice = _RACE if "stale" in problems[0] else "Check that the token may write there."
    raise ConsulError(f"Consul refused a transaction: {summary}. {advice}", reply.status_code)


def _how_far(steps: list[Step], done: list[Step], unsure: int) -> str:
    """How far a sync got. `unsure` counts the steps after `done` that Consul may or may not have applied."""
    if not done and not unsure:
        return "Nothing was changed."
    writes = sum(step.new is not None for step in steps)
    written = sum(step.new is not None for step in done)
    text = f"Done: {written} of {writes} writes and {len(done) - written} of {len(steps) - writes} deletions"
    if done:
        text += f", up to {done[-1].key!r}"
    if unsure:
        text += f"; perhaps also the next {unsure}"
    return f"{text}. Run it again to finish."


def _as_text(value: bytes | None) -> str | None:
    """A value as a diff shows it: exactly if it is UTF-8 text, and otherwise only its size."""
    if value is None:
        return None
    if b"\0" not in value:
        with contextlib.suppress(UnicodeError):
            return value.decode()
    return f"(binary, {len(value)} bytes)\n"
