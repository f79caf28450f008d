"""The values of LocalForward, RemoteForward and DynamicForward."""

import re
from collections.abc import Callable

from tunnelkit.ssh.ssh_config.syntax import Invalid
from tunnelkit.ssh.ssh_config.values import port

_HOST = r"\[[^\]]+\]|[^:/\[]*"
_PATH = r"[^:/]*/[^:]*"
_FORWARD = re.compile(
    rf"(?:(?P<path>{_PATH})|(?:(?P<host>{_HOST}):)?(?P<port>[\w-]+))"
    rf"(?::(?:(?P<to_path>{_PATH})|(?P<to_host>{_HOST}):(?P<to_port>[\w-]+)))?"
)


def has_target(text: str) -> bool:
    found = _FORWARD.fullmatch(text)
    return bool(found and (found["to_path"] or found["to_port"]))


def forward(text: str, expand_path: Callable[[str], str], *, target: bool | None) -> str:
    """Check a forward and give it in the command line's spelling.

    `target` says whether it must have a target or must not, and None allows both.
    """
    found = _FORWARD.fullmatch(text)
    if not found or found["to_host"] == "" or target not in (None, has_target(text)):
        example = "1080 or 127.0.0.1:1080" if target is False else "8080 web:80, with IPv6 in brackets"
        raise Invalid(f"needs a value like {example}.")
    fields = []
    for name, value in found.groupdict().items():
        if value is None:
            continue
        if name.endswith("path"):
            value = expand_path(value)
        elif name.endswith("port"):
            value = str(port(value, 0 if name == "port" else 1))
        elif ":" not in value:
            value = value.strip("[]")
        fields.append(value)
    return ":".join(fields)
