"""Starting a tunnel in the background, or finding the one that is already there."""

import contextlib
from dataclasses import replace

from tunnelkit.config.plan import Plan
from tunnelkit.control.worker import WorkerHandle
from tunnelkit.errors import SettingsError
from tunnelkit.model.events import PromptHandler
from tunnelkit.model.status import Status
from tunnelkit.named.acquire import Mismatch, borrow_or_claim
from tunnelkit.named.derived import derived_identities
from tunnelkit.named.records import claim_name
from tunnelkit.named.request import Request, resolved
from tunnelkit.named.state import Claim, Identity, StateFiles
from tunnelkit.ssh import pace

_PROGRAM = "tunnelkit.named.background"
_MAX_ALIKE = 1000
"""The limit on background tunnels that run at once for the same `tunnelkit ssh` command line."""


async def detach(request: Request, on_prompt: PromptHandler | None) -> Status:
    """Start the requested tunnel in the background, and return its status once it is ready. Raises TunnelError.

    If a tunnel is already running under the name, it is reused if it matches the request, and Mismatch is raised if it
    does not. A request with no name gets one that is derived from its plan.
    """
    request, identity = request.locate(is_looking=False)
    if identity is None:
        request = replace(request, prepared=await resolved(request.plan()))
    found = await _find_or_claim(request, identity)
    if isinstance(found, Status):
        return found
    with found as claim:
        return await start_in_background(replace(request.plan(), name=claim.files.name), claim, on_prompt)


async def start_in_background(plan: Plan, claim: Claim, on_prompt: PromptHandler | None) -> Status:
    """Start the process of a named tunnel, and return its status once it is ready. Raises TunnelError.

    `claim` is the lock on the name, and the caller closes it. The new process inherits the lock, so there is no moment
    at which a racing start could take the name.
    """
    # When a command starts several tunnels, this keeps it from repeating a login that has just been refused.
    async with pace.delegated(plan):
        tunnel = await WorkerHandle.open(plan, None, on_prompt, module=_PROGRAM, lock=claim.descriptor)
    return tunnel.let_go()


async def _find_or_claim(request: Request, identity: Identity | None) -> Status | Claim:
    """Return the status of a running tunnel that matches the request, or else the lock on a name to start it under."""
    *tentative, last = [identity] if identity else derived_identities(request.plan())
    as_ssh = request.prepared and request.prepared.as_ssh
    if as_ssh and as_ssh.command:
        # A remote command must run each time that it is asked for, so a running tunnel is never reused for it.
        return await claim_name(last) if identity else _claim_numbered([*tentative, last][0])
    for candidate in tentative:
        # A mismatch means that the same command line has just taken this name for another destination.
        with contextlib.suppress(Mismatch):
            return await _status_or_claim(request, candidate)
    try:
        return await _status_or_claim(request, last)
    except Mismatch:
        if identity or not (as_ssh and as_ssh.control_path):
            raise
        return _claim_numbered(last)  # A derived name leaves the control path out, and ssh runs a master for each.


async def _status_or_claim(request: Request, identity: Identity) -> Status | Claim:
    async with contextlib.AsyncExitStack() as held:
        found = await borrow_or_claim(held, identity, request)
        return found if isinstance(found, Claim) else await found.status()


def _claim_numbered(first: Identity) -> Claim:
    """Lock the first free name among NAME, NAME-2, NAME-3 and so on. Raises SettingsError if all are taken."""
    for count in range(1, _MAX_ALIKE + 1):
        if claim := StateFiles(Identity(f"{first.name}-{count}") if count > 1 else first).claim():
            return claim
    raise SettingsError(f"The tunnel {first.name} is already running {_MAX_ALIKE} times. See `tunnelkit ls`.")
