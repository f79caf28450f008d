"""The read-only health server. A request only reads the tunnels' status, and never makes a tunnel connect.

A connection carries one request, of at most MAX_REQUEST bytes, and lasts at most TIME_LIMIT seconds.

The server has no authentication, so it must be given statuses from `Engine.status(public=True)`. Those leave out text
from servers and other programs, which might hold a secret. On loopback it also checks the Host header, against DNS
rebinding: a web page can point its own name at 127.0.0.1, and the browser would then let it read the answers.
"""

import asyncio
import contextlib
import ipaddress
import json
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

import anyio
import h11

from tunnelkit.errors import ListenError
from tunnelkit.health import metrics
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.status import Status
from tunnelkit.runtime.tasks import ClientSet, CrashHandler

log = logging.getLogger(__name__)

MAX_REQUEST = 8192
MAX_CLIENTS = 128
TIME_LIMIT = 5.0
_MAX_LATE_READS = 128
_TEXT = "text/plain; charset=utf-8"

Snapshot = Callable[[], Sequence[Status]]
"""A function that returns the current public status of every tunnel."""


def respond(received: bytes, snapshot: Snapshot, loopback_name: str | None = None) -> bytes | None:
    """Return the whole response to what a client has sent so far, or None if its request is not complete yet.

    If the server listens on loopback, `loopback_name` is the host that it was told to listen on. A request then gets
    403 if its Host header is anything but that name, localhost or an IP address.
    """
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_REQUEST - 1)
    parser.receive_data(received[:MAX_REQUEST])
    try:
        request = parser.next_event()
    except h11.RemoteProtocolError as error:
        return _response(error.error_status_hint, _TEXT, b"bad request\n")
    if not isinstance(request, h11.Request):
        return None
    host = dict(request.headers).get(b"host")  # Browsers always send one, but HTTP/1.0 probes need not.
    if loopback_name and host and not _is_local_host(host.decode("latin-1"), loopback_name):
        return _response(403, _TEXT, b"the Host must be localhost or an IP address\n", request.method != b"HEAD")
    if request.method not in (b"GET", b"HEAD"):
        return _response(405, _TEXT, b"only GET and HEAD\n")
    return _response(*_page(request.target.partition(b"?")[0], snapshot), send_body=request.method == b"GET")


@contextlib.asynccontextmanager
async def health_server(where: Endpoint, snapshot: Snapshot, on_crash: CrashHandler) -> AsyncIterator[None]:
    """Serve /healthz, /readyz, /status and /metrics at `where` during the block. Raises ListenError.

    With no host in `where`, it listens on 127.0.0.1. `on_crash` gets any unexpected exception from serving a client.
    """
    where = Endpoint(where.host or "127.0.0.1", where.port)

    def answer(received: bytes) -> bytes | None:
        return respond(received, snapshot, where.host if is_loopback else None)

    is_loopback = True  # Check the Host header of any client that arrives before the bound addresses are known.
    # At MAX_CLIENTS the oldest client is dropped, so that slow clients cannot shut out a probe.
    clients = ClientSet(partial(_serve, answer), MAX_CLIENTS, on_crash, evict=True)
    try:
        server = await asyncio.start_server(clients.accept, where.host, where.port, limit=MAX_REQUEST)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0  # a failed look-up has none, or a negative one
        why = os.strerror(number).lower() if number > 0 else "the name is not known"
        raise ListenError(
            f"Cannot serve health on {where}: {why}. Choose another --health (TUNNELKIT_HEALTH)."
        ) from error
    is_loopback = all(ipaddress.ip_address(sock.getsockname()[0]).is_loopback for sock in server.sockets)
    log.info("Health is served on http://%s.", Endpoint(*server.sockets[0].getsockname()[:2]))
    try:
        yield
    finally:
        server.close()
        clients.close()


def _is_local_host(header: str, own_name: str) -> bool:
    """Return whether a Host header is one that no stranger's DNS controls: an address, localhost or `own_name`."""
    try:
        name = (urlsplit(f"//{header}").hostname or "").removesuffix(".")
        if name not in ("localhost", own_name.lower().removesuffix(".")):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


async def _serve(
    answer: Callable[[bytes], bytes | None], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    try:
        with anyio.move_on_after(TIME_LIMIT):
            received = b""
            while (response := answer(received) if received else None) is None:
                chunk = await reader.read(MAX_REQUEST)
                if not chunk:
                    return
                received += chunk
            with contextlib.suppress(RuntimeError):  # uvloop raises it if the client has been reset meanwhile.
                writer.write(response)
                writer.write_eof()
            # Read any further input first. Closing with input unread sends a reset, which can make the client lose the
            # response.
            for _ in range(_MAX_LATE_READS):
                if not await reader.read(MAX_REQUEST):
                    break
            writer.close()
            await writer.wait_closed()
    finally:
        writer.transport.abort()


def _page(path: bytes, snapshot: Snapshot) -> tuple[int, str, bytes]:
    if path == b"/healthz":
        return 200, _TEXT, b"ok\n"
    tunnels = snapshot()
    if path == b"/readyz":
        reasons = [f"{t.name}: {t.reason}\n" if t.name else f"{t.reason}\n" for t in tunnels if not t.ready]
        return (503, _TEXT, "".join(reasons).encode(errors="replace")) if reasons else (200, _TEXT, b"ready\n")
    if path == b"/status":
        only = tunnels[0].to_json() if len(tunnels) == 1 else {}
        report = only | {"ready": all(t.ready for t in tunnels), "tunnels": [t.to_json() for t in tunnels]}
        return 200, "application/json", json.dumps(report).encode() + b"\n"
    if path == b"/metrics":
        return 200, metrics.CONTENT_TYPE, metrics.render(tunnels)
    return 404, _TEXT, b"try /healthz, /readyz, /status or /metrics\n"


def _response(code: int, kind: str, body: bytes, send_body: bool = True) -> bytes:
    head = (
        f"HTTP/1.1 {code} {HTTPStatus(code).phrase}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n"
        "Allow: GET, HEAD\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + (body if send_body else b"")
