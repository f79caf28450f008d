"""`tunnelkit demo`."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator

import typer

import tunnelkit
from tunnelkit_cli import output

app = typer.Typer()


@app.command()
def demo() -> None:
    """See a tunnel survive a dropped link. It needs no set-up, and stays on this machine."""
    from tunnelkit.testing import Gateway

    output.configure(level=logging.ERROR)
    for name in [name for name in os.environ if name.startswith("TUNNELKIT_")]:
        del os.environ[name]  # they are meant for the user's own gateway
    os.environ.setdefault("HOME", os.devnull)  # The test gateway needs one, and a container may have none.
    with _web_service() as service, Gateway({"web.internal:80": service}) as gateway:
        print(f"Started an SSH gateway on {gateway.address}, with a web service behind it.\n")
        print(f"$ tunnelkit open {gateway.address} web.internal:80")
        with tunnelkit.open(gateway.address, "web.internal:80", **gateway.settings) as tunnel:
            output.print_ready(tunnel.status(), as_json=False)
            print(f"\nGET {tunnel.url}/  ->  {_get(tunnel.host, tunnel.port)}")
            print("\nDropping the SSH link...\n")
            gateway.drop_links()
            print(f"GET {tunnel.url}/  ->  {_get(tunnel.host, tunnel.port)}")
            print(f"\nThe same port answered again, after {tunnel.status().reconnects} reconnect.")
    print("Now with your own: tunnelkit open USER@JUMPBOX HOST:PORT")


def _get(host: str, port: int) -> str:
    from http.client import HTTPConnection

    with contextlib.closing(HTTPConnection(host, port, timeout=30)) as connection:
        connection.request("GET", "/")
        response = connection.getresponse()
        return f"{response.status} {response.read().decode()}"


@contextlib.contextmanager
def _web_service() -> Iterator[str]:
    import itertools
    from http.server import BaseHTTPRequestHandler
    from socketserver import TCPServer

    plans = itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"Hello from behind the gateway (request {next(plans)})".encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    with TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
