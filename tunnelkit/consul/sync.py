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

from tunnelkit.consul.keys import Entry, kv_path
from tunnelkit.discovery.consul_api import ConsulAPI
from tunnelkit.errors import ConsulError, TunnelError, reworded
from tunnelkit.http.diffs import diff
from tunnelkit.http.transport import is_outcome_unknown
from tunnelkit.model.secrets import printable

MAX_OPERATIONS = 64
"""The most operations that Consul takes in one transaction before 1.14. Later versions take more."""

MAX_TRANSACTION = 512 * 1024
"""Consul's limit on the encoded body of a transaction, in bytes."""

_RACE = "Something else is writing there."


class KeyChange(NamedTuple):
    """The change to one key. `old` is None if the key is created, and `new` is None if it is deleted."""

    key: str
    old: Entry | None
    new: bytes | None

    def encode(self, scope: Mapping[str, str]) -> bytes:
        """Return the change as one operation of a transaction. `scope` holds the client's URL parameters."""
        # To Consul, the index 0 means that the key must not exist.
        operation = {"Verb": "delete-cas", "Key": self.key, "Index": self.old.modify_index if self.old else 0}
        # A transaction ignores the namespace and partition in its URL, and takes them only from each operation.
        operation |= {
            name: scope[key] for key, name in (("ns", "Namespace"), ("partition", "Partition")) if key in scope
        }
        if self.new is not None:
            flags = self.old.flags if self.old else 0
            operation |= {"Verb": "cas", "Value": base64.b64encode(self.new).decode(), "Flags": flags}
        return json.dumps({"KV": operation}, separators=(",", ":")).encode()

    def diff(self) -> str:
        """Return the change as a unified diff."""
        old, new = _as_text(self.old.value if self.old else None), _as_text(self.new)
        # Two binary values of one length are described alike, and the change would not show.
        is_hidden = new == old and self.old is not None and self.old.value != self.new
        return diff(self.key, old, f"{new}(with other content)\n" if is_hidden else new)


@dataclass(frozen=True)
class Changes:
    """What a sync did, or would do, as sorted lists of whole keys. It is false if that is nothing."""

    created: list[str]
    updated: list[str]
    deleted: list[str]
    _steps: list[KeyChange] = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self._steps)

    @property
    def diff(self) -> str:
        """The changes as a unified diff, which shows the values."""
        return "".join(step.diff() for step in sorted(self._steps, key=lambda step: step.key))


def plan(live: Mapping[str, Entry], wanted: Mapping[str, bytes]) -> list[KeyChange]:
    """Return the steps from `live` to `wanted`: the writes and then the deletions, each in the order of their keys."""
    written = [key for key in sorted(wanted) if key not in live or live[key].value != wanted[key]]
    deleted = sorted(live.keys() - wanted.keys())
    return [KeyChange(key, live.get(key), wanted.get(key)) for key in written + deleted]


def summarise(steps: list[KeyChange]) -> Changes:
    """Return a plan in the form that the caller of a sync gets."""
    return Changes(
        created=[step.key for step in steps if step.old is None],
        updated=[step.key for step in steps if step.old is not None and step.new is not None],
        deleted=[step.key for step in steps if step.new is None],
        _steps=steps,
    )


async def carry_out(
    api: ConsulAPI, prefix: str, steps: list[KeyChange], progress: Callable[[int, int], object] | None
) -> None:
    """Send a plan, one batch at a time. The first failure stops it, and is raised with how far it got."""
    done: list[KeyChange] = []
    for batch, body in batches(steps, api.params):
        try:
            await (_put(api, batch[0]) if body is None else _transact(api, body))
        except TunnelError as error:
            how_far = _how_far(steps, done, unsure=len(batch) if is_outcome_unknown(error.__cause__) else 0)
            raise reworded(error, f"The sync of {prefix} stopped. {error}\n{how_far}") from error.__cause__
        done += batch
        if progress:
            progress(len(done), len(steps))


def batches(steps: list[KeyChange], scope: Mapping[str, str]) -> Iterator[tuple[list[KeyChange], bytes | None]]:
    """Split a plan into requests within Consul's limits, and yield the steps of each with its transaction's body.

    A value that fits in no transaction has a request of its own, with None for a body. Those come first, from the
    largest down, so that if the agent's limit refuses any value, it does so before anything has changed.
    """
    encoded = {step: step.encode(scope) for step in steps}
    oversized = [step for step in steps if not _fits([encoded[step]])]
    for step in sorted(oversized, key=lambda step: len(step.new or b""), reverse=True):
        del encoded[step]
        yield [step], None

    batch: dict[KeyChange, bytes] = {}
    for step, operation in encoded.items():
        if not _fits([*batch.values(), operation]):
            yield list(batch), b"[%b]" % b",".join(batch.values())
            batch = {}
        batch[step] = operation
    if batch:
        yield list(batch), b"[%b]" % b",".join(batch.values())


def _fits(operations: list[bytes]) -> bool:
    """Whether these operations fit in one transaction, with its brackets and commas."""
    return len(operations) <= MAX_OPERATIONS and sum(map(len, operations)) + len(operations) + 1 <= MAX_TRANSACTION


async def _put(api: ConsulAPI, step: KeyChange) -> None:
    params = {"cas": step.old.modify_index, "flags": step.old.flags} if step.old else {"cas": 0}
    if not api.succeeded(await api.request("PUT", kv_path(step.key), params=params, content=step.new)):
        raise ConsulError(f"The key {step.key} changed after it was read. {_RACE}", HTTPStatus.CONFLICT.value)


async def _transact(api: ConsulAPI, body: bytes) -> None:
    """Send one transaction. If Consul refuses any of it, none of it is applied, and ConsulError is raised."""
    reply = await api.request("PUT", "/v1/txn", content=body, allow=[HTTPStatus.CONFLICT])
    with api.reading(reply) as outcome:
        problems = [printable(problem["What"]) for problem in outcome["Errors"] or ()]
    if problems:
        others = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        # Consul gives a lost race and a missing permission the same status, so only its words tell them apart.
        advice = _RACE if "stale" in problems[0] else "Check that the token may write there."
        raise ConsulError(f"Consul refused a transaction: {problems[0]}{others}. {advice}", reply.status_code)


def _how_far(steps: list[KeyChange], done: list[KeyChange], unsure: int) -> str:
    """Say how far a sync got. `unsure` counts the steps after `done` that Consul may or may not have applied."""
    if not done and not unsure:
        return "Nothing was changed."
    writes, written = (sum(step.new is not None for step in some) for some in (steps, done))
    counts = f"{written} of {writes} writes and {len(done) - written} of {len(steps) - writes} deletions"
    last = f", up to {done[-1].key!r}" if done else ""
    perhaps = f"; perhaps also the next {unsure}" if unsure else ""
    return f"Done: {counts}{last}{perhaps}. Run it again to finish."


def _as_text(value: bytes | None) -> str | None:
    """Return a value as a diff shows it: exactly if it is UTF-8 text, and otherwise only its size."""
    if value is not None and b"\0" not in value:
        with contextlib.suppress(UnicodeError):
            return value.decode()
    return None if value is None else f"(binary, {len(value)} bytes)\n"
