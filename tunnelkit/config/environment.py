"""Settings from TUNNELKIT_* variables. An empty variable counts as unset."""

import os
import re

from tunnelkit.config.secrets import SECRET_VARIABLES, printable, shown
from tunnelkit.config.settings import SETTINGS, Layer, parse_layer, suggestion
from tunnelkit.errors import SettingsError

PREFIX = "TUNNELKIT_"
MAX_SECRET_FILE = 64 * 1024

_KNOWN = SECRET_VARIABLES | {
    PREFIX + name.upper() for name in (*SETTINGS, "gateway", "targets", "health", "log_format")
}
# What Kubernetes and Docker links inject for a service called `tunnelkit`, or `tunnelkit-something`.
_INJECTED = re.compile(r"TUNNELKIT_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_(TCP|UDP|SCTP)\w*|ENV_\w+|NAME)")


def variable(name: str) -> str | None:
    """The value of TUNNELKIT_<NAME>, unless it is empty or is not meant for us."""
    full_name = PREFIX + name.upper()
    value = os.environ.get(full_name, "")
    return value if value.strip() and not _is_injected(full_name, value) else None


def environment_layer() -> Layer:
    layer: Layer = {}
    for name, setting in SETTINGS.items():
        origin, value = PREFIX + name.upper(), variable(name)
        path = variable(f"{name}_file") if setting.secret else None
        if path is not None:
            if value is not None:
                raise SettingsError(f"Both {origin} and {origin}_FILE are set. Unset one of them.")
            origin += "_FILE"
            # A key stays a path, so that one that is replaced on disk is picked up.
            value = path if name == "key" else _read_secret(origin, path)
        layer |= parse_layer({name: value}, {name: origin}.__getitem__)
    return layer


def misspelt_variables() -> list[str]:
    """A warning for each TUNNELKIT_* variable that nothing reads."""
    return [
        f"{printable(name)} is not a setting, and is ignored.{suggestion(name, _KNOWN)}"
        for name, value in sorted(os.environ.items())
        if name.startswith(PREFIX) and name not in _KNOWN and not _is_injected(name, value)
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
            return content.decode("utf-8-sig", "replace").removesuffix("\n").removesuffix("\r")
        problem = f"the file is larger than {MAX_SECRET_FILE} bytes"
    raise SettingsError(f"{origin}: {problem}. It must name a file that holds the secret.")
