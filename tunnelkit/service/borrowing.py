"""Using a named tunnel that is already running, or else taking its name. wanted.py says which tunnel will do."""

import contextlib
import logging

import anyio

from tunnelkit.config.plan import Plan
from tunnelkit.control import commands
from tunnelkit.control.attachment import Attachment, lends_link
from tunnelkit.control.peer import Peer, PeerLost
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.status import Status
from tunnelkit.service import running
from tunnelkit.service.running import NotRunning
from tunnelkit.service.state import Claim, NoStateFolder, StateFiles
from tunnelkit.service.wanted import NeedsOwnLogin, Terms, TunnelChoice, Wanted

log = logging.getLogger(__name__)

START_PATIENCE = 60.0
"""How long a process may hold a name without answering for it."""

_POLL = 0.05
_CLAIM_TRIES = 5
_CLAIM_RETRY = 0.02
"""`ls` holds a name for a moment as it clears a stale record, so one refusal is not final."""


async def borrow(name: str, wanted: Wanted, *, needs_link: bool = False, waits: bool = True) -> Attachment:
    """The running tunnel, which is not idle until the caller closes this. Unless it `waits`, it may be unready.

    Raises NotRunning, NeedsOwnLogin, or SettingsError if it is not as `wanted`.
    """
    async with contextlib.AsyncExitStack() as undo:
        peer, status = await undo.enter_async_context(running.connected(name))
        with contextlib.suppress(PeerLost):
            description = await running.describe(peer)
            if needs_link and not lends_link(description):
                raise NeedsOwnLogin(f"The running tunnel {name} is of an older release, which cannot lend its link.")
            await _check_flags(peer, name, wanted.flag_terms(description))
            terms = wanted.terms(status, description)
            if await _borrow(peer, terms, waits) is not None:
                attachment = Attachment(peer, status, description)
                await attachment.refresh()
                if terms.warning:
                    log.warning("%s", terms.warning)
                attachment.held = undo.pop_all()
                return attachment
            await peer.wait_closed()  # It was closing, or has just failed.
    raise NotRunning(f"The tunnel {name} has just ended.")


async def borrow_or_claim(
    held: contextlib.AsyncExitStack, name: str, wanted: Wanted, needs_link: bool = False
) -> Attachment | Claim:
    """The running tunnel once it is ready, borrowed until `held` closes; or else the name, which the caller releases.

    Of many racing callers one gets the name, and the others wait for its tunnel.
    """
    files = StateFiles(name)
    for _ in range(int(START_PATIENCE / _POLL)):
        if (claim := files.claim()) is not None:
            return claim
        with contextlib.suppress(NotRunning):
            attachment = await borrow(name, wanted, needs_link=needs_link)
            held.push_async_callback(attachment.close)
            return attachment
        await anyio.sleep(_POLL)
    raise TunnelError(
        f"Another process holds the name {name} but does not answer. It may be waiting at a prompt, "
        f"or be on another machine that shares {files.folder}."
    )


async def borrow_link_or_plan(choice: TunnelChoice) -> Attachment | Plan:
    """For a command that needs no port: the running tunnel, which the caller closes, or the plan for a login."""
    if choice.name is None:
        return choice.plan()
    try:
        return await borrow(choice.name, choice.wanted, needs_link=True, waits=False)
    except (NotRunning, NoStateFolder):
        return choice.plan()
    except TunnelError as why:
        return own_plan(choice, why)


def own_plan(choice: TunnelChoice, why: TunnelError) -> Plan:
    """The plan for a login beside a running tunnel that will not do. It says why."""
    try:
        plan = choice.plan()
    except SettingsError as problem:
        if str(problem) in str(why):
            raise why from None
        raise SettingsError(f"{why}\nA separate login needs the tunnel's entry. {problem}") from None
    log.log(logging.INFO if isinstance(why, NeedsOwnLogin) else logging.WARNING, "%s\nLogging in separately.", why)
    return plan


async def claim_name(name: str) -> Claim:
    """Take a name, or raise SettingsError."""
    for _ in range(_CLAIM_TRIES):
        if (claim := StateFiles(name).claim()) is not None:
            return claim
        await anyio.sleep(_CLAIM_RETRY)
    raise SettingsError(f"The tunnel {name} is already running. End it with `tunnelkit close {name}`.")


async def _check_flags(peer: Peer, name: str, terms: Terms) -> None:
    if terms.plan is not None:
        try:
            await _borrow(peer, terms, waits=False)
        except SettingsError:
            raise NeedsOwnLogin(f"The running tunnel {name} has other settings than these flags give.") from None


async def _borrow(peer: Peer, terms: Terms, waits: bool) -> Status | None:
    plan = terms.plan.to_json() if terms.plan else None
    if waits or not lends_link(await running.describe(peer)):  # An older release always waits.
        return await peer.call(commands.borrow, plan, terms.ignored)
    return await peer.call(commands.borrow, plan, terms.ignored, False)
