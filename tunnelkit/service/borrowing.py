"""Using a named tunnel that is already running. Names are shared by all of a user's projects, so each way of
borrowing says what the running tunnel must be. One project's `db` is never taken for another's."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import anyio

from tunnelkit.config.file import DEFAULT_FILE, NoSuchEntry, real_path
from tunnelkit.config.plan import Plan
from tunnelkit.config.settings import SETTINGS
from tunnelkit.control import commands
from tunnelkit.control.commands import Description, other_settings
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.status import Status
from tunnelkit.service import running
from tunnelkit.service.running import NotRunning
from tunnelkit.service.state import Claim, StateFiles

log = logging.getLogger(__name__)

START_PATIENCE = 60.0
"""How long a process may hold a name without answering for it."""

_POLL = 0.05
_CLAIM_TRIES = 5
_CLAIM_RETRY = 0.02
"""`ls` holds a name for a moment as it clears a stale record, so one refusal is not final."""
_FIRST_RELEASE_SETTINGS = """
    user port jump ssh_config ssh_option key key_passphrase password known_hosts host_key_policy host_key
    forward_agent forward_agent_keys connect_timeout connect_retries target_timeout keepalive hold drain idle_timeout
    bind allow reverse socks max_connections window_budget check
""".split()  # noqa: SIM905
_ROUTE_SETTINGS = ("user", "port", "jump", "ssh_config", "ssh_option")
"""With the gateway, these decide which machine a target's name leads to."""


@dataclass(frozen=True)
class Terms:
    """What the running tunnel is to compare itself with: a plan, less the `ignored` parts."""

    plan: Plan | None = None
    ignored: Sequence[str] = ()


class Wanted(Protocol):
    """One way of borrowing."""

    def terms(self, status: Status, description: Description | None) -> Terms:
        """Raises SettingsError if that tunnel will not do. The first release has no `description`."""


class AnyTunnel:
    """Whatever runs under the name will do."""

    def terms(self, status: Status, description: Description | None) -> Terms:
        return Terms()


@dataclass(frozen=True)
class SameAs:
    """The tunnel must be the same as this plan, but for the `ignored` settings."""

    plan: Plan
    ignored: Sequence[str] = ()

    def terms(self, status: Status, description: Description | None) -> Terms:
        # A tunnel drops the settings that its release does not know, so it cannot compare those itself.
        known = _FIRST_RELEASE_SETTINGS if description is None else description["settings"]
        unknown = [name for name in self.plan.origins if name not in (*known, *self.ignored)]
        if unknown:
            raise other_settings(status.name, unknown)
        return Terms(self.plan, self.ignored)


@dataclass(frozen=True)
class FromEntry:
    """The tunnel must lead where an entry of `file` does. `read_entry` raises SettingsError if that cannot be read."""

    read_entry: Callable[[], Plan]
    file: str | None

    def terms(self, status: Status, description: Description | None) -> Terms:
        try:
            entry = self.read_entry()
        except SettingsError as problem:
            self._check_without_entry(problem, status.name, description)
            return Terms()
        offered = {(forward.name, forward.target) for forward in status.forwards}
        wanted = {(spec.name, spec.target and str(spec.target)) for spec in entry.forwards}
        if status.gateway != entry.shown_gateway or not wanted <= offered:
            raise SettingsError(
                f"The tunnel {status.name} is running through {status.gateway}, but not with the gateway and targets "
                f"that the file gives it. End it with `tunnelkit close {status.name}`, "
                f"or use it as it is with `tunnelkit run --name {status.name}`."
            )
        is_masked = entry.shown_gateway != entry.gateway  # Then only the tunnel itself can compare its gateway.
        if description is not None and (is_masked or description["file"] not in (None, entry.file)):
            return Terms(entry, ["forwards", *(name for name in SETTINGS if name not in _ROUTE_SETTINGS)])
        return Terms()

    def _check_without_entry(self, problem: SettingsError, name: str | None, description: Description | None) -> None:
        """The entry's variables may be set only where the tunnel was started. Then it is still this file's tunnel."""
        source = description and description["file"]
        if self.file is None and not os.path.lexists(DEFAULT_FILE):  # The name is all that was asked for.
            if source and not real_path(None).startswith(os.path.join(os.path.dirname(source), "")):
                log.warning("There is no %s here. Using the running tunnel %s, from %s.", DEFAULT_FILE, name, source)
        elif description is None:
            log.warning("%s Using the running tunnel %s all the same: it is too old to name its file.", problem, name)
        elif source is None and isinstance(problem, NoSuchEntry):
            log.warning("%s Using the running tunnel %s, which was opened without a file.", problem, name)
        elif source != real_path(self.file):
            raise SettingsError(
                f"{problem}\nThe running tunnel {name} is not from this file, so it is not used. "
                f"To use it as it is, write `tunnelkit run --name {name}`."
            ) from None


async def borrow_or_claim(held: contextlib.AsyncExitStack, name: str, wanted: Wanted) -> Status | Claim:
    """The running tunnel once it is ready, borrowed until `held` closes; or else the name, which the caller releases.

    Of many racing callers one gets the name, and the others wait for its tunnel.
    """
    files = StateFiles(name)
    for _ in range(int(START_PATIENCE / _POLL)):
        if (claim := files.claim()) is not None:
            return claim
        with contextlib.suppress(NotRunning, PeerLost):
            peer, status = await held.enter_async_context(running.connected(name))
            terms = wanted.terms(status, await _describe(peer))
            borrowed = await peer.call(commands.borrow, terms.plan.to_json() if terms.plan else None, terms.ignored)
            if borrowed is not None:
                return borrowed
            await peer.wait_closed()  # It was closing, or has just failed.
        await anyio.sleep(_POLL)
    raise TunnelError(
        f"Another process holds the name {name} but does not answer. It may be waiting at a prompt, "
        f"or be on another machine that shares {files.folder}."
    )


async def claim_name(name: str) -> Claim:
    """Take a name, or raise SettingsError."""
    for _ in range(_CLAIM_TRIES):
        if (claim := StateFiles(name).claim()) is not None:
            return claim
        await anyio.sleep(_CLAIM_RETRY)
    raise SettingsError(f"The tunnel {name} is already running. End it with `tunnelkit close {name}`.")


async def _describe(peer: Peer) -> Description | None:
    try:
        return await peer.call(commands.describe)
    except PeerLost:
        raise
    except TunnelError:  # The first release does not know the command.
        return None
