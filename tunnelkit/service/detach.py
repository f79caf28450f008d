"""Starting a tunnel in the background, or finding the one that is already there."""

import contextlib
import hashlib
import json
import re
from dataclasses import replace

from tunnelkit.config.plan import Plan
from tunnelkit.config.settings import SETTINGS
from tunnelkit.config.values import is_inline_key
from tunnelkit.control import commands
from tunnelkit.control.worker import Worker
from tunnelkit.model.addresses import parse_gateway
from tunnelkit.model.events import PromptHandler
from tunnelkit.model.status import Status
from tunnelkit.service.borrowing import borrow_or_claim, claim_name
from tunnelkit.service.state import Claim, StateFiles
from tunnelkit.service.wanted import SameAs

_HOST_LENGTH = 24
_DIGEST_LENGTH = 8
_MAX_ALIKE = 1000


async def detach(plan: Plan, on_prompt: PromptHandler | None) -> Status:
    """Return once a background tunnel for this plan is ready, or raise why it is not."""
    found = await _find_or_claim(plan)
    if isinstance(found, Status):
        return found
    plan = replace(plan, name=found.files.name)

    # The lock is handed to the new process, so there is no moment at which a racing start could take it.
    worker = Worker(None, on_prompt)
    with found as claim:
        try:
            await worker.spawn("tunnelkit.service.background", plan, keep=[claim.descriptor], detached=True)
            started = await worker.call(commands.start)
        except BaseException:
            await worker.stop()
            raise
    worker.let_go()
    return started


async def _find_or_claim(plan: Plan) -> Status | Claim:
    name = plan.name or derived_name(plan)
    if not (plan.as_ssh and plan.as_ssh.command):
        async with contextlib.AsyncExitStack() as held:
            found = await borrow_or_claim(held, name, SameAs(replace(plan, name=name)))
            return found if isinstance(found, Claim) else found.status()
    # A command is run each time that it is asked for, so its tunnel is never one that is already there.
    if plan.name is None:
        for count in range(1, _MAX_ALIKE):
            if claim := StateFiles(name if count == 1 else f"{name}-{count}").claim():
                return claim
    return await claim_name(name)


def derived_name(plan: Plan) -> str:
    """The same for the same plan, in every release, as remembered ports are found by it.

    Only settings that were given go into it, so a new one changes no name. It is a file name, so no secret does.
    """
    data = plan.to_json()
    given = {name: data["settings"][name] for name in plan.origins if not SETTINGS[name].secret}
    keys = [key.get_secret_value() for key in plan.settings.key or ()]
    key_paths = [key for key in keys if not is_inline_key(key)]
    as_ssh = [data["as_ssh"]] if "as_ssh" in data else []
    text = json.dumps([plan.gateway, data["forwards"], given, key_paths, *as_ssh], sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]
    host = re.sub(r"[^a-z0-9]+", "-", parse_gateway(plan.gateways[0]).host.lower())[:_HOST_LENGTH].strip("-")
    return f"{host or 'tunnel'}-{digest}"
