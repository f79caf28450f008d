"""Starting a tunnel in the background, or finding the one that is already there."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import time
from dataclasses import replace

from tunnelkit.config.addresses import parse_gateway
from tunnelkit.config.request import Request
from tunnelkit.config.settings import SETTINGS
from tunnelkit.config.values import is_inline_key
from tunnelkit.errors import TunnelError
from tunnelkit.events import PromptHandler
from tunnelkit.service import control
from tunnelkit.service.slot import Slot
from tunnelkit.status import Status
from tunnelkit.worker.parent import Worker

_POLL = 0.05
_START_PATIENCE = 60.0


async def detach(request: Request, on_prompt: PromptHandler | None) -> Status:
    """Return once a background tunnel for this request is ready, or raise why it is not."""
    name = request.name or derived_name(request)
    request, slot = replace(request, name=name), Slot(name)
    deadline = time.monotonic() + _START_PATIENCE
    # Whoever gets the lock hands it to the new process, so of many racing starts only one spawns.
    while (lock := slot.lock()) is None:
        with contextlib.suppress(control.NotRunning):
            async with control.borrowed(name, request) as status:
                return status
        if time.monotonic() > deadline:
            raise TunnelError(f"Something holds {slot.path('lock')} but does not answer; perhaps on another machine.")
        await asyncio.sleep(_POLL)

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
