"""`tunnelkit demo`."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import tunnelkit
from tunnelkit.runtime import loops
from tunnelkit_cli import output

if TYPE_CHECKING:
    from http.client import HTTPResponse

    from tunnelkit.testing import Gateway


_MIB = 1024 * 1024
_DOWNLOAD_MIB = 128
"""Half of it is more than can have arrived early when the link is dropped."""
_FETCH = """
from urllib.request import urlopen
with urlopen("http://web.internal/", timeout=30) as response:
    print(f"GET {response.url}  ->  {response.status} {response.read().decode()}")
"""


def demo() -> None:
    """See a port and a download survive a dropped link, and a route.

    It needs no set-up, and stays on this machine.
    """
    from tunnelkit.testing import DemoGateway

    output.configure(level=logging.ERROR)
    for name in [name for name in os.environ if name.startswith("TUNNELKIT_")]:
        del os.environ[name]  # they are meant for the user's own gateway
    piece = os.urandom(_MIB)
    with _web_service(piece) as service, DemoGateway({"web.internal:80": service}) as gateway:
        print(f"Started an SSH gateway on {gateway.address}, with a web service behind it.\n")
        _show_port(gateway)
        try:
            _show_download(gateway, service, piece)
        except tunnelkit.TargetError as error:  # It also takes a temporary folder that can be written.
            print(f"That cannot be shown on this machine. {error}\n")
        try:
            _show_route(gateway)
        except tunnelkit.SettingsError as error:
            print(f"That cannot be shown on this machine. {error}\n")
    print("Now with your own: tunnelkit open USER@JUMPBOX HOST:PORT")


def _show_port(gateway: "Gateway") -> None:
    print(f"$ tunnelkit open {gateway.address} web.internal:80")
    with tunnelkit.open(gateway.address, "web.internal:80", **gateway.settings) as tunnel:
        output.print_ready(tunnel.status(), as_json=False)
        for is_first in (True, False):
            with _get(tunnel, "/") as response:
                print(f"GET {tunnel.url}/  ->  {response.status} {response.read().decode()}")
            if is_first:
                print("Dropping the SSH link...")
                gateway.drop_links()
        print(f"The same port answered again, after {tunnel.status().reconnects} reconnect.\n")


def _show_download(gateway: "Gateway", service: str, piece: bytes) -> None:
    print(f"$ tunnelkit open {gateway.address} web={service} --resume")
    if sys.platform == "win32":
        raise tunnelkit.TargetError("--resume works from Windows, but its gateway must be a Unix system.")
    with tunnelkit.open(gateway.address, f"web={service}", **gateway.settings | {"resume": True}) as tunnel:
        output.print_ready(tunnel.status(), as_json=False)
        with _get(tunnel, "/big") as response:
            intact = sum(response.read(_MIB) == piece for _ in range(_DOWNLOAD_MIB // 2))
            print(f"GET {tunnel.url}/big  ->  {intact} of {_DOWNLOAD_MIB} MiB so far")
            print("Dropping the SSH link...")
            gateway.drop_links()
            intact += sum(response.read(_MIB) == piece for _ in range(_DOWNLOAD_MIB // 2))
        reconnects = tunnel.status().reconnects
        print(f"The same download carried on: {intact} of {_DOWNLOAD_MIB} MiB intact, after {reconnects} reconnect.\n")


def _show_route(gateway: "Gateway") -> None:
    from tunnelkit.named.request import Request
    from tunnelkit.run.command import Surroundings, run_with_tunnel

    print(f"$ tunnelkit run {gateway.address} --route '*.internal' -- python fetch.py", flush=True)
    request = Request(gateway.address, flags={**gateway.settings, "route": "*.internal"})
    if not loops.run(run_with_tunnel(request, [sys.executable, "-I", "-c", _FETCH], Surroundings({}, False), None)):
        print("The same service answered an ordinary program by its real name, with no root.\n")


@contextlib.contextmanager
def _get(tunnel: "tunnelkit.BlockingTunnel", path: str) -> Iterator["HTTPResponse"]:
    from http.client import HTTPConnection

    with contextlib.closing(HTTPConnection(tunnel.host, tunnel.port, timeout=30)) as connection:
        connection.request("GET", path)
        with connection.getresponse() as response:
            yield response


@contextlib.contextmanager
def _web_service(piece: bytes) -> Iterator[str]:
    import itertools
    from http.server import BaseHTTPRequestHandler
    from socketserver import TCPServer

    requests = itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            if self.path == "/big":
                self.wfile.writelines([piece] * _DOWNLOAD_MIB)
            else:
                self.wfile.write(f"Hello from behind it (request {next(requests)})".encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    with TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
