"""Getting a handle on the tunnel that a command asks for: the running tunnel if it matches, or else a new one.

To borrow a tunnel is to use a running one through its control socket, without logging in. A `Claim` is the lock on a
tunnel's name. An entry is a tunnel's table in tunnelkit.toml.
"""

import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace

import anyio

from tunnelkit.config.plan import CONSUL_PREFIX, Plan
from tunnelkit.config.setting import Reload
from tunnelkit.config.settings import SETTINGS
from tunnelkit.control.client import SocketHandle
from tunnelkit.control.handle import TunnelHandle
from tunnelkit.control.messages import VERSION
from tunnelkit.control.peer import Handler, PeerLost, answer_nothing
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.events import PromptHandler
from tunnelkit.named import registry
from tunnelkit.named.connection import connected
from tunnelkit.named.identity import as_typed
from tunnelkit.named.match import Match
from tunnelkit.named.registry import NotRunning
from tunnelkit.named.request import Need, Request
from tunnelkit.named.state import Claim, Identity, NoStateFolder, StateFiles

log = logging.getLogger(__name__)

START_PATIENCE = 60.0
"""How many seconds to wait for a process that has locked a name to answer on that name's control socket."""

_POLL = 0.05


class Mismatch(SettingsError):
    """The running tunnel is not the one that was asked for.

    `match` lists the differences, and `plan` is the plan to use if the command logs in separately.
    """

    def __init__(self, message: str, match: Match, plan: Plan) -> None:
        super().__init__(message)
        self.match = match
        self.plan = plan


@contextlib.asynccontextmanager
async def acquire(request: Request, need: Need, on_prompt: PromptHandler | None = None) -> AsyncIterator[TunnelHandle]:
    """Yield a handle on the tunnel that `request` asks for, and close the handle on leaving. Raises TunnelError.

    A borrowed tunnel does not count as idle during the block, and keeps running after it. A tunnel that was opened for
    the request ends with the block. With Need.PORTS, leaving waits in both cases for the uploads that clients have
    finished, and raises UndeliveredError if one is not delivered.
    """
    async with contextlib.AsyncExitStack() as held:
        found = await borrow_or_plan(held, request, need)
        if isinstance(found, TunnelHandle):
            yield found
            if need is Need.PORTS:
                await found.settle()
            return
        # This import loads asyncssh, which is slow and is not needed to borrow a tunnel.
        from tunnelkit.named.service import open_for_command

        plan, claim = found
        plan = request.for_login(plan.without_forwards() if need is Need.LINK else plan)
        # The name is locked only while the tunnel starts and chooses its ports. The tunnel gets no control socket,
        # because nobody may borrow a tunnel that ends with this command.
        with claim or contextlib.nullcontext():
            tunnel = await open_for_command(plan, claim, on_prompt, logs_failure=need is Need.PORTS)
        held.enter_context(tunnel.engine.borrow())
        yield await held.enter_async_context(tunnel)


async def borrow_or_plan(
    held: contextlib.AsyncExitStack, request: Request, need: Need
) -> TunnelHandle | tuple[Plan, Claim | None]:
    """Return a handle on the running tunnel if `request` can use it, and otherwise a plan and a claim for logging in.

    This is `acquire` without the login. The claim is None unless the new tunnel is to listen on the ports that its name
    remembers. The handle or the claim is entered into `held`, which closes it.

    Raises TunnelError. That is Mismatch if the running tunnel differs and the need is RUNNING, or if it has
    `Match.conflicts` and the need is PORTS. It is NotRunning only if the need is RUNNING.
    """
    request, identity = request.locate()
    if identity is None:
        return request.plan(), None
    if need is Need.RUNNING:
        registry.check_known(identity, request.file)
        return await _borrow_matching(held, identity, request, need)
    try:
        if need is Need.LINK:
            return await _borrow_matching(held, identity, request, need)
        found = await borrow_or_claim(held, identity, request)
    except NotRunning:
        return request.plan(), None
    except Mismatch as why:
        if need is Need.PORTS and why.match.conflicts:
            raise
        log.log(logging.WARNING if why.match.conflicts else logging.INFO, "%s\nLogging in separately.", why)
        return why.plan, None
    except NoStateFolder as error:
        log.log(logging.DEBUG if need is Need.LINK else logging.WARNING, "%s Until then, no port is remembered.", error)
        return request.plan(), None
    if isinstance(found, TunnelHandle):
        return found
    claim = held.enter_context(found)
    held.enter_context(claim.passing())
    return request.plan(), claim


async def borrow_or_claim(
    held: contextlib.AsyncExitStack, identity: Identity, request: Request
) -> TunnelHandle | Claim:
    """Return a handle on the running tunnel once it is ready or, if none is running, a claim on its name.

    `held` closes the handle, but the caller closes the claim. When callers race, one gets the claim and the others wait
    for its tunnel. Raises Mismatch if the running tunnel differs from the request, and TunnelError if the process that
    holds the name does not answer within START_PATIENCE.
    """
    files = StateFiles(identity)
    for _ in range(int(START_PATIENCE / _POLL)):
        if (claim := files.claim()) is not None:
            return claim
        with contextlib.suppress(NotRunning):
            return await _borrow_matching(held, identity, request, Need.PORTS)
        await anyio.sleep(_POLL)
    raise TunnelError(
        f"Another process holds the name {identity.name} but does not answer. It may be waiting at a prompt, "
        f"or be on another machine that shares {files.folder}."
    )


@contextlib.asynccontextmanager
async def borrowed(identity: Identity, handler: Handler = answer_nothing) -> AsyncIterator[SocketHandle]:
    """Yield a handle on the tunnel that runs under `identity`, whatever its settings, and close the handle on leaving.

    `handler` answers the calls that the tunnel makes back, such as prompts. Raises NotRunning, or TunnelError if the
    tunnel does not answer or speaks another version of the control protocol.
    """
    async with connected(identity, handler) as (peer, status):
        if peer.version != VERSION:
            raise registry.of_another_release(identity.name)
        plan = None
        with contextlib.suppress(PeerLost):
            plan = await peer.ask("borrow")
        if plan is None:
            await peer.wait_closed()  # The tunnel is closing. Its name is free once it has hung up.
            raise registry.just_ended(identity)
        async with SocketHandle(peer, replace(Plan.from_json(plan), name=identity.name), status) as tunnel:
            yield tunnel


async def _borrow_matching(
    held: contextlib.AsyncExitStack, identity: Identity, request: Request, need: Need
) -> TunnelHandle:
    """Borrow the running tunnel into `held` if it suits the request. Raises Mismatch or NotRunning otherwise."""
    async with contextlib.AsyncExitStack() as undo:
        tunnel = await undo.enter_async_context(borrowed(identity))
        status = await tunnel.status()
        match, tunnel.asked, own = await request.compare(tunnel.plan, status, uses_ports=need is not Need.LINK)
        # Need.RUNNING wants only the addresses. A tunnel keeps those through an outage, but one that is still making
        # its first connection may not have chosen them yet.
        must_wait = need is Need.PORTS or (need is Need.RUNNING and status.state == "connecting")
        if not match.obstacles and (not must_wait or await tunnel.wait_ready()):
            if overruled := [name for name in match.tuning if name in request.flags]:
                log.info("The running tunnel %s keeps its own %s.", identity.name, ", ".join(overruled))
            held.push_async_exit(undo.pop_all())
            return tunnel
    # These errors are raised outside the block, because a handle adds the tunnel's latest failure as a note to any
    # error that leaves its `async with`, and that failure has nothing to do with them.
    if not match.obstacles:
        raise registry.just_ended(identity)
    raise Mismatch(_why_not(match, request, identity), match, own)


def _why_not(match: Match, request: Request, identity: Identity) -> str:
    """Return the message of a Mismatch: what differs, and which command would put it right."""
    words = as_typed(identity.name, identity.project)
    stale = [name for name in match.obstacles if name not in request.additions]
    if identity.project is None or not stale:
        return (
            f"The tunnel {identity.name} is already running with other settings: {', '.join(match.obstacles)}. "
            f"Use another name, or end it with `tunnelkit close {words}`."
        )
    fixed = [
        name
        for name in stale
        if name.startswith(CONSUL_PREFIX) or (name in SETTINGS and SETTINGS[name].reload is Reload.NEVER)
    ]
    advice = f"`tunnelkit reload` cannot change {', '.join(fixed)}, so run `tunnelkit restart {words}`"
    return (
        f"The running tunnel {identity.name} differs from its entry, as that reads here, in: {', '.join(stale)}. "
        f"{advice if fixed else f'Run `tunnelkit reload {words}`'}, or use it as it is with "
        f"`tunnelkit run --name {words}`."
    )
