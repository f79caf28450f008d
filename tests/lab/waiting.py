"""Waiting for a condition, and a port for a server that cannot pick its own."""

import asyncio
import random
import socket
import time

PATIENCE = 30


def until(condition, what="the condition", timeout=PATIENCE):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return value


async def eventually(condition, what="the condition", timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        await asyncio.sleep(0.01)
    return value


_ports = random.SystemRandom()


def free_port():
    """Below the range that the kernel hands out, so that no client takes it before the server does."""
    while True:
        port = _ports.randrange(10000, 32000)
        with socket.socket() as sock:
            try:
                sock.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
