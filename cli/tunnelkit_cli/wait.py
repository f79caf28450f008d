"""`tunnelkit wait`."""

import time
from typing import Annotated

import typer

from tunnelkit.config import values
from tunnelkit.config.secrets import printable, shown
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit_cli.options import health_address

app = typer.Typer()

_POLL = 0.1
_LEAST_PATIENCE = 1.0


@app.command()
def wait(
    what: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME|URL", help="A tunnel, or a health server. Default: TUNNELKIT_HEALTH, or every tunnel."
        ),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="Give up after this long; 0 looks once.")] = "60s",
) -> None:
    """Wait until a tunnel is ready. Exits 1, with the reason, if it is not in time.

    \b
    Examples:
      tunnelkit wait staging --timeout 30s
      tunnelkit wait http://127.0.0.1:9090
    """
    try:
        seconds = values.duration(timeout)
    except ValueError as problem:
        raise SettingsError(f"Bad value {shown(timeout)} for --timeout: {problem}.") from None
    if what is None and (health := health_address(None)):
        what = f"http://{health.diallable}"
    deadline = time.monotonic() + seconds
    while True:
        left = max(deadline - time.monotonic(), _LEAST_PATIENCE)
        reason = _ask_server(what, min(left, 5)) if what and ":" in what else _ask_tunnels(what)
        if reason is None:
            return
        if time.monotonic() >= deadline:
            raise TunnelError(f"Not ready after {seconds:g} s. {reason}")
        time.sleep(_POLL)


def _ask_server(url: str, patience: float) -> str | None:
    import http.client
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
        connection = kinds[parts.scheme](parts.hostname or "127.0.0.1", parts.port, timeout=patience)
        connection.putrequest("GET", parts.path if parts.path.strip("/") else "/readyz")
    except (ValueError, KeyError, http.client.InvalidURL):
        raise SettingsError(f"Bad URL {shown(url)}: write http://HOST:PORT.") from None
    try:
        connection.endheaders()
        response = connection.getresponse()
        if response.status == 200:
            return None
        return printable(response.read(2000).decode(errors="replace"), 2000) or f"It answered {response.status}."
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        return f"The health server at {shown(url)} does not answer: {printable(str(error))}."
    finally:
        connection.close()


def _ask_tunnels(name: str | None) -> str | None:
    from tunnelkit import offload
    from tunnelkit.service import control

    try:
        tunnels = [offload.run(control.status(name.removeprefix("@")))] if name else offload.run(control.running())
    except SettingsError:
        raise
    except TunnelError as error:  # it may be about to start
        return str(error)
    if not tunnels:
        return "No named tunnel is running, and TUNNELKIT_HEALTH is not set."
    return next((f"{tunnel.name}: {tunnel.reason}" for tunnel in tunnels if not tunnel.ready), None)
