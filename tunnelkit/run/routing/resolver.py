"""How this machine's C library looks names up, as resolv.conf and nsswitch.conf say."""

import contextlib
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from tunnelkit.model.routes import Address, address_of, normal_name

_MAX_SIZE = 1024 * 1024


@dataclass(frozen=True)
class ResolverConfig:
    """The settings that decide which DNS queries a program makes for a name, and where it sends them."""

    servers: list[Address]
    search: list[str]
    """The domains that are appended to a name, one after the other."""
    ndots: int
    """A name with fewer dots than this is tried with the search domains first, and as it stands last."""


def read_resolver_config(environment: Mapping[str, str]) -> ResolverConfig:
    """Read resolv.conf as glibc does for a program with this environment."""
    lines = [words for line in _read("/etc/resolv.conf").splitlines() if (words := re.split("[#;]", line)[0].split())]
    servers = [address_of(word.partition("%")[0]) for key, *words in lines if key == "nameserver" for word in words[:1]]
    searches = [
        socket.gethostname().split(".", 1)[1:],
        *(words for key, *words in lines if key in ("search", "domain")),
    ]
    search = environment["LOCALDOMAIN"].split() if "LOCALDOMAIN" in environment else searches[-1]
    options = [*(" ".join(words) for key, *words in lines if key == "options"), environment.get("RES_OPTIONS", "")]
    ndots = ["1", *re.findall(r"\bndots:([0-9]{1,9})", " ".join(options))][-1]
    return ResolverConfig(list(filter(None, servers)), list(filter(None, map(normal_name, search))), int(ndots))


def read_host_sources() -> list[str]:
    """Return the words of the `hosts` line in nsswitch.conf, such as `files`, `resolve` and `dns`."""
    line = re.search(r"^\s*hosts\s*:([^#\n]*)", _read("/etc/nsswitch.conf"), re.MULTILINE)
    return line[1].split() if line else []


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read(_MAX_SIZE)
    return ""
