"""The lifecycle, and failures that are our own."""

import asyncio
import itertools
import os
import subprocess
import sys

import pytest

import tunnelkit
from tests.lab.target import exchange, is_reset
from tests.lab.waiting import PATIENCE, until
from tunnelkit.engine.lifecycle import IllegalTransition, Lifecycle, Phase
from tunnelkit.forward.reverse import ReverseForward
from tunnelkit.forward.targets import FixedTarget
from tunnelkit.runtime.tasks import TaskScope


def broken(*arguments, **keywords):
    raise ZeroDivisionError


@pytest.mark.parametrize(("before", "after"), list(itertools.product(Phase, Phase)))
def test_a_tunnel_only_goes_forward_and_closes_by_way_of_closing(before, after):
    lifecycle = Lifecycle()
    lifecycle.phase = before
    skips = (after is Phase.CLOSED and before is not Phase.CLOSING) or (before, after) == (Phase.NEW, Phase.RUNNING)
    if after.value > before.value and not skips:
        lifecycle.enter(after)
        assert lifecycle.phase is after
    else:
        with pytest.raises(IllegalTransition):
            lifecycle.enter(after)


def test_a_crash_in_a_forwards_set_up_is_logged_and_raised(sshd, echo, monkeypatch, caplog):
    monkeypatch.setattr(ReverseForward, "set_up", broken)
    with pytest.raises(tunnelkit.TunnelError, match=r"ZeroDivisionError\. This is a bug") as caught:
        tunnelkit.start(sshd.address, reverse=echo.address, **sshd.settings)
    assert isinstance(caught.value.__cause__, ZeroDivisionError) and "Traceback" in caplog.text


def test_a_crash_after_the_start_fails_the_tunnel_which_keeps_its_port(sshd, link, echo, monkeypatch):
    events = []
    with tunnelkit.open(link.address, echo.address, check=True, on_event=events.append, **sshd.settings) as tunnel:
        monkeypatch.setattr(FixedTarget, "check", broken)
        link.cut()
        with pytest.raises(tunnelkit.TunnelError, match="ZeroDivisionError"):
            tunnel.wait()
        assert tunnel.status().state == "failed" and is_reset(tunnel.port)
    assert [event.kind for event in events][-2:] == ["failed", "closed"]


def test_a_crash_over_one_client_resets_and_counts_that_client_alone(sshd, echo, monkeypatch, caplog):
    with tunnelkit.open(sshd.address, echo.address, **sshd.settings) as tunnel:
        with monkeypatch.context() as patch:
            patch.setattr("tunnelkit.relay.opener.Opener.open", broken)
            assert is_reset(tunnel.port)
        assert exchange(tunnel.port) == b"ping"
        assert until(lambda: tunnel.status().errors) == {"internal": 1} and "ZeroDivisionError" in caplog.text


async def test_a_job_that_is_cancelled_at_once_still_cleans_up_and_a_crash_spares_the_others():
    crashes, log = [], []

    async def wait(name):
        try:
            await asyncio.Event().wait()
        finally:
            log.append(name)

    scope = TaskScope(crashes.append)
    asyncio.get_running_loop().call_soon(scope.spawn, wait, "from a callback")
    scope.spawn(wait, "cancelled").cancel()
    scope.spawn(broken)
    while len(scope) != 1 or not crashes:
        await asyncio.sleep(0)
    assert (log, [type(crash) for crash in crashes]) == (["cancelled"], [ZeroDivisionError])
    await asyncio.create_task(scope.aclose())
    assert (log, len(asyncio.all_tasks())) == (["cancelled", "from a callback"], 1)


async def test_a_program_that_cancels_every_task_can_still_leave_the_block(sshd, echo):
    async with tunnelkit.open(sshd.address, echo.address, **sshd.settings) as tunnel:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.wait(others)
    assert (tunnel.status().state, len(asyncio.all_tasks())) == ("closed", 1)


def test_the_library_changes_nothing_process_wide(sshd, echo):
    code = f"""
import ctypes.util, gc, os, resource, sys, warnings, asyncio
def state():
    return dict(os.environ), list(warnings.filters), gc.get_threshold(), resource.getrlimit(resource.RLIMIT_NOFILE)
class Watched(type(ctypes.util)):
    def __setattr__(self, name, value):
        sys.exit("ctypes was patched")
ctypes.util.__class__, before = Watched, state()
import tunnelkit
with tunnelkit.open({sshd.address!r}, {echo.address!r}, **{sshd.settings!r}):
    assert state() == before
"""
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stderr) == (0, "")
