"""Starting a tunnel in the background, or finding the one that is already there."""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import replace

from tunnelkit.config.addresses import parse_gateway
from tunnelkit.config.request import Request
from tunnelkit.config.settings import SETTINGS
from tunnelkit.config.values import is_inline_key
from tunnelkit.events import PromptHandler
from tunnelkit.service import control
from tunnelkit.service.slot import Slot
from tunnelkit.status import Status
from tunnelkit.worker.parent import Worker


async def detach(request: Request, on_prompt: PromptHandler | None) -> Status:
    """Return once a background tunnel for this request is ready, or raise why it is not."""
    name = request.name or derived_name(request)
    request, slot = replace(request, name=name), Slot(name)
    async with contextlib.AsyncExitStack() as held:
        lock = await control.borrow_or_lock(held, slot, request)
    if isinstance(lock, Status):
        return lock

    # The lock is handed to the new process, so there is no moment at which a racing start could take it.
    worker = Worker(None, on_prompt)
    try:
        await worker.spawn("tunnelkit.service.background", request, keep=[lock], detached=True)
        started: Status = await worker.call("start")
    except BaseException:
        await worker.stop()
        raise
    finally:
        os.close(lock)
    worker.let_go()
    return started


def derived_name(request: Request) -> str:
    """The same for the same request. It becomes a file name, so no secret goes into it."""
    data = request.to_json()
    given = {name: data["settings"][name] for name in request.settings.origins if not SETTINGS[name].secret}
    paths = [key for key in request.settings.key or () if not is_inline_key(key)]
    digest = hashlib.sha256(json.dumps([request.gateway, data["forwards"], given, paths], sort_keys=True).encode())
    host = re.sub(r"[^a-z0-9]+", "-", parse_gateway(request.gateway).host.lower())[:24].strip("-")
    return f"{host or 'tunnel'}-{digest.hexdigest()[:8]}"
