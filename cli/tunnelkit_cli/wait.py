"""`tunnelkit wait`. A container's health check runs it again and again, so it loads nothing to do with SSH."""

import http.client
import threading
import time
from typing import Annotated
from urllib.parse import urlsplit

import typer

from tunnelkit.config import values
from tunnelkit.config.environment import health_address
from tunnelkit.errors import SettingsError, TunnelError
from tunnelkit.model.secrets import printable, shown
from tunnelkit_cli import completion, output
from tunnelkit_cli.arguments import File

_POLL = 0.1
_LEAST_PATIENCE = 2.0
_MOST_PATIENCE = 5.0
"""The bounds on the wait for one answer from a health server."""
_MAX_REASON = 2000


def wait(
    what: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME|URL",
            autocompletion=completion.names,
            help="A tunnel, or a health server. Default: TUNNELKIT_HEALTH, or this project's tunnels and your own.",
        ),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="Give up after this long; 0 looks once.")] = "60s",
    file: File = None,
) -> int:
    """Wait until a tunnel is ready.

    It exits with 1 and the reason if that is not in time. If the tunnel fails, it ends with that failure.

    \b
    Examples:
      tunnelkit wait staging --timeout 30s
      tunnelkit wait http://127.0.0.1:9090
    """
    try:
        seconds = values.duration(timeout)
    except ValueError as problem:
        raise SettingsError(f"Bad value {shown(timeout)} for --timeout: {problem}.") from None
    if what is not None and not what.strip():
        raise SettingsError("The name or URL to wait for is empty. Is a variable unset?")
    if what is not None and what.isdigit():  # It is a port, as in `--health 9090`.
        what = f"127.0.0.1:{what}"
    if what is None:
        url = str(health.diallable) if (health := health_address()) else None
    else:
        url = what if ":" in what else None
    # A server that was named may be anywhere. That of TUNNELKIT_HEALTH is this machine's, with its tunnels' records.
    is_local = not (what and url)
    tunnels = None
    deadline = time.monotonic() + seconds
    while True:
        patience = min(max(deadline - time.monotonic(), _LEAST_PATIENCE), _MOST_PATIENCE)
        reason = _ask_server(url, patience) if url else None
        if is_local and (reason or not url):
            from tunnelkit_cli.awaited import Awaited

            tunnels = tunnels or Awaited(what, file)
            own_reason = tunnels.why_not_ready()
            if failure := tunnels.failure():
                output.log.error("The tunnel %s has failed. %s", failure.name, failure.reason)
                return failure.exit_code
            reason = reason or own_reason
        if reason is None:
            return 0
        if time.monotonic() >= deadline:
            raise TunnelError(f"Not ready after {seconds:g} s. {reason}" if seconds else f"Not ready. {reason}")
        time.sleep(_POLL)


def _ask_server(url: str, patience: float) -> str | None:
    """Return why the server is not ready, or None. No proxy is used and no redirect followed."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        kinds = {"http": (http.client.HTTPConnection, 80), "https": (http.client.HTTPSConnection, 443)}
        kind, usual_port = kinds[parts.scheme]
        host = parts.hostname or ("" if "://" in url else "127.0.0.1")  # `:9090` is as in --health.
        if not host or parts.port == 0:
            raise ValueError
        connection = kind(host, parts.port or usual_port, timeout=patience)
        path = parts.path if parts.path.strip("/") else "/readyz"
        connection.putrequest("GET", f"{path}?{parts.query}" if parts.query else path)
    except (ValueError, KeyError, http.client.InvalidURL):
        raise SettingsError(f"Bad URL {shown(url)}: write http://HOST:PORT.") from None

    def silent(why: str) -> str:
        return f"The health server at {shown(url)} does not answer: {printable(why)}."

    def ask() -> str | None:
        try:
            connection.endheaders()
            response = connection.getresponse()
            if response.status == 200:
                return None
            body = printable(response.read(_MAX_REASON).decode(errors="replace"), _MAX_REASON)
            if response.status == 503 and body:
                return body
            return f"{shown(url)} answered {response.status}. Is it tunnelkit's health server?"
        except (OSError, ValueError, http.client.HTTPException) as error:
            return silent(getattr(error, "strerror", None) or str(error))
        finally:
            connection.close()

    # A socket's timeout covers neither a look-up that hangs nor an answer that trickles in.
    answers: list[str | None] = []
    asking = threading.Thread(target=lambda: answers.append(ask()), daemon=True)
    asking.start()
    asking.join(patience)
    return answers[0] if answers else silent("timed out")
