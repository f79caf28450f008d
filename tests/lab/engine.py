"""A tunnel's engine, for tests that look at what the public faces do not show."""

import contextlib

from tunnelkit.config.sources import make_plan
from tunnelkit.engine.engine import Engine


@contextlib.asynccontextmanager
async def started(gateway, *targets, on_event=None, on_prompt=None, **settings):
    engine = Engine(make_plan(gateway, targets, settings), on_event, on_prompt)
    await engine.start()
    try:
        yield engine
    finally:
        await engine.close()
