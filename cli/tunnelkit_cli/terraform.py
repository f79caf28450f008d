"""`tunnelkit terraform`: a program for Terraform's `external` data source."""

import sys
from dataclasses import replace

from tunnelkit.config.settings import SETTINGS
from tunnelkit.config.values import is_inline_key
from tunnelkit.errors import SettingsError
from tunnelkit.model.names import suggestion
from tunnelkit.model.secrets import is_key_text, shown
from tunnelkit.named.detach import detach
from tunnelkit.named.request import Request
from tunnelkit.runtime import loops
from tunnelkit_cli import output
from tunnelkit_cli.inputs import parse_json, read_text

IDLE_TIMEOUT = 3600.0

_OWN_KEYS = ("gateway", "target", "name", "file")
_EXAMPLE = '{"gateway": "jumpbox", "target": "consul:8500"}'


def terraform() -> None:
    """Be the program of Terraform's `external` data source.

    Reads a JSON query from stdin: gateway, target and, optionally, name and any settings but secrets. Starts or reuses
    a background tunnel that ends itself after an idle hour, and prints its host, port and address.

    \b
    Example:
      data "external" "consul" {
        program = ["tunnelkit", "terraform"]
        query   = { gateway = "jumpbox", target = "consul:8500" }
      }
    """
    if sys.stdin.isatty():
        raise SettingsError(f"This reads a query from stdin, as in: echo '{_EXAMPLE}' | tunnelkit terraform")
    request = request_for(_read_query())
    (name,) = request.plan().typed
    forward = next(forward for forward in loops.run(detach(request, None)).forwards if forward.name == name)
    output.print_json({"host": forward.host or "", "port": str(forward.port or ""), "address": forward.address})


def _read_query() -> dict[str, object]:
    """Return the query on stdin. Empty values are left out: that is what an unset Terraform variable gives."""
    try:
        query = parse_json(read_text("-"))
    except SettingsError as error:
        raise SettingsError(f"Bad query on stdin. {error} Write it as in {_EXAMPLE}.") from None
    if not isinstance(query, dict):
        raise SettingsError(f"The query on stdin must be a JSON object, as in {_EXAMPLE}.")
    given = {}
    for spelling, value in query.items():
        key = spelling.replace("-", "_")
        if key not in SETTINGS and key not in _OWN_KEYS:
            raise SettingsError(
                f"Unknown key {shown(spelling)} in the query.{suggestion(key, [*_OWN_KEYS, *SETTINGS])}"
            )
        if isinstance(value, list | dict):
            raise SettingsError(f"{key} in the query must be a string. Join several values with commas.")
        if value is not None and str(value).strip():
            given[key] = value
            _refuse_secret(key, str(value))
    return given


def _refuse_secret(key: str, value: str) -> None:
    if key == "key" and not is_inline_key(value):
        return
    if key in SETTINGS and SETTINGS[key].secret:
        variable = f"TUNNELKIT_{key.upper()}"
    elif "PRIVATE KEY" in value and is_key_text(value):
        variable = "TUNNELKIT_KEY"
    else:
        return
    raise SettingsError(
        f"{key} in the query is a secret, and Terraform would store it in its state. "
        f"Remove it, and set {variable} or {variable}_FILE where Terraform runs."
    )


def request_for(query: dict[str, object]) -> Request:
    """Return the request of a query, with an idle timeout unless it has one. Raises SettingsError."""
    gateway, target, name, file = (str(query.pop(key, "")) for key in _OWN_KEYS)
    if not gateway or not target:
        raise SettingsError(f"The query has no {'target' if gateway else 'gateway'}. Write it as in {_EXAMPLE}.")

    request = Request(gateway, [target], query, file or None, name or None, "{} in the query".format)
    plan = request.plan()
    if plan.settings.on_demand:
        raise SettingsError("on_demand is not for Terraform: the tunnel would never end. Set it to false in the query.")
    # Terraform makes no call at the end of a run, so the tunnel has to end itself.
    return request if "idle_timeout" in plan.origins else replace(request, flags=query | {"idle_timeout": IDLE_TIMEOUT})
