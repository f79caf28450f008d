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
"""The most tunnels of one ssh command line that may run at once."""


async def detach(request: Request, on_prompt: PromptHandler | None) -> Status:
    """Return the status of a background tunnel for this request once it is ready, or raise why it is not.

    A tunnel that is already running under its name is reused if it matches, and is an error if it does not.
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
    """Start the process of a named tunnel, and return its status once it is ready. The caller closes the claim.

    The new process inherits the lock, so there is no moment at which a racing start could take the name.
    """
    async with pace.delegated(plan):  # A login that another entry's process has just had refused is not tried again.
        tunnel = await WorkerHandle.open(plan, None, on_prompt, module=_PROGRAM, lock=claim.descriptor)
    return tunnel.let_go()


async def _find_or_claim(request: Request, identity: Identity | None) -> Status | Claim:
    *tentative, last = [identity] if identity else derived_identities(request.plan())
    if request.prepared and request.prepared.as_ssh and request.prepared.as_ssh.command:
        # A command is run each time that it is asked for, so its tunnel is never one that is already there.
        return await claim_name(last) if identity else _claim_numbered([*tentative, last][0])
    for candidate in tentative:
        with contextlib.suppress(Mismatch):  # The same words are starting for another destination just now.
            return await _status_or_claim(request, candidate)
    return await _status_or_claim(request, last)


async def _status_or_claim(request: Request, identity: Identity) -> Status | Claim:
    async with contextlib.AsyncExitStack() as held:
        found = await borrow_or_claim(held, identity, request)
        return found if isinstance(found, Claim) else await found.status()


def _claim_numbered(first: Identity) -> Claim:
    for count in range(1, _MAX_ALIKE):
        if claim := StateFiles(Identity(f"{first.name}-{count}") if count > 1 else first).claim():
            return claim
    raise SettingsError(f"The tunnel {first.name} is already running {_MAX_ALIKE} times. See `tunnelkit ls`.")
