"""Reading the TUNNELKIT_* variables. An empty variable counts as unset."""

import os
import re
from collections.abc import Iterable

import webencodings

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import Endpoint, parse_listen
from tunnelkit.model.names import suggestion
from tunnelkit.model.secrets import SECRET_VARIABLES, printable, shown

PREFIX = "TUNNELKIT_"
MAX_SECRET_FILE = 64 * 1024

_OTHER_VARIABLES = ("gateway", "targets", "health", "log_format")
# What Kubernetes and Docker links inject for a service called `tunnelkit`, or `tunnelkit-something`.
_INJECTED = re.compile(r"TUNNELKIT_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*|ENV_\w+|NAME)")


def variable(name: str) -> str | None:
    """Return the value of TUNNELKIT_<NAME>, unless it is empty or a container platform has injected it."""
    full_name = PREFIX + name.upper()
    value = os.environ.get(full_name, "")
    return value if value.strip() and not _is_injected(full_name, value) else None


def secret_variable(name: str) -> tuple[str | None, str]:
    """Return the secret in TUNNELKIT_<NAME>, or in the file that TUNNELKIT_<NAME>_FILE names, and that variable."""
    full_name = PREFIX + name.upper()
    value = variable(name)
    path = variable(f"{name}_file")
    if path is None:
        return value, full_name
    if value is not None:
        raise SettingsError(f"Both {full_name} and {full_name}_FILE are set. Unset one of them.")
    full_name += "_FILE"
    # A key stays a path, so that one that is replaced on disk is picked up.
    return (path if name == "key" else _read_secret(full_name, path)), full_name


def health_address(given: str | None = None) -> Endpoint | None:
    """Return where to serve health: as `given`, or else as TUNNELKIT_HEALTH says. `:9090` is every interface."""
    text = given or variable("health")
    if not text:
        return None
    return parse_listen("0.0.0.0" + text if text.startswith(":") else text, "health address")


def misspelt_variables(settings: Iterable[str]) -> list[str]:
    """Return a warning for each TUNNELKIT_* variable that nothing reads."""
    known = SECRET_VARIABLES | {PREFIX + name.upper() for name in (*settings, *_OTHER_VARIABLES)}
    return [
        f"{printable(name)} is not a setting, and is ignored.{suggestion(name, known)}"
        for name, value in sorted(os.environ.items())
        if name.startswith(PREFIX) and name not in known and not _is_injected(name, value)
    ]


def _is_injected(name: str, value: str) -> bool:
    if name.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://")):
        return True
    return bool(_INJECTED.fullmatch(name))


def _read_secret(origin: str, path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SECRET_FILE + 1)
    except OSError as error:
        # The value is not shown unless it looks like a path: it may be the secret, in the wrong variable.
        which = f" {shown(path)}" if path.startswith(("/", "./")) else ""
        problem = f"cannot read the file{which}: {error.strerror}"
    else:
        if len(content) <= MAX_SECRET_FILE:
            return webencodings.decode(content, "utf-8")[0].removesuffix("\n").removesuffix("\r")
        problem = f"the file is larger than {MAX_SECRET_FILE} bytes"
    raise SettingsError(f"{origin}: {problem}. It must name a file that holds the secret.")
