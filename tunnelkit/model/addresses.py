"""The grammar of gateways and forwards.

Parsers here do no I/O, take at most `MAX_ADDRESS` characters, and raise only SettingsError.
"""

import ipaddress
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, cast
from urllib.parse import parse_qsl, unquote, urlencode

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import expand_home
from tunnelkit.model.secrets import is_key_text, shown

MAX_ADDRESS = 1024
MAX_GATEWAYS = 16
SERVICE_SCHEME = "consul://"
EVERY_ADDRESS = "*"
"""As a listener's host: all addresses of both families, as ssh takes it."""
PATH_STARTS = ("/", "./", "../", "~/")

ForwardKind = Literal["local", "reverse", "socks"]

_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::([0-9]{0,5}))?")
_ALIAS = re.compile(r"""(?!-)[^\s'`"$\\;&<>|(){}@\[\]]+""")
"""What ssh takes as a host on its command line."""
_SERVICE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,255}")
_SEPARATING_COMMA = re.compile(r",(?![^\[]*\])")
"""A comma separates two gateways unless it is in brackets."""
_FIELD = re.compile(r"(\[[^\]]*\]|[^:]*)(:|\Z)")


@dataclass(frozen=True)
class Endpoint:
    """A TCP address, or a unix socket if `path` is set. A listener's empty host stands for the default."""

    host: str = ""
    port: int = 0
    path: str = ""

    def __str__(self) -> str:
        return self.path or (f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}")

    @property
    def diallable(self) -> "Endpoint":
        """The address to connect to, to reach a TCP listener that is bound to this one."""
        loopback = {"": "127.0.0.1", EVERY_ADDRESS: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
        return replace(self, host=loopback.get(self.host, self.host))


@dataclass(frozen=True)
class Service:
    """A target that is whichever instances of a Consul service are healthy, and have all of the `tags`."""

    name: str
    tags: tuple[str, ...] = ()
    datacenter: str = ""

    def __str__(self) -> str:
        filters = [("tag", tag) for tag in self.tags] + [("dc", self.datacenter)] * bool(self.datacenter)
        return f"{SERVICE_SCHEME}{self.name}?{urlencode(filters)}".removesuffix("?")


Target = Endpoint | Service


@dataclass(frozen=True)
class GatewayAddress:
    """A hop as it was typed. None leaves the choice to ssh_config."""

    host: str
    user: str | None = None
    port: int | None = None


@dataclass(frozen=True)
class PrivateProxy:
    """What sets the proxy that `run` adds for its command apart from a `-D` port.

    It asks for a password of its own, and connects to this machine's loopback where a `-D` port reaches the gateway's.
    If it has routes, it also connects from this machine to whatever they do not cover.
    """

    password: str = field(repr=False)
    route: tuple[str, ...] = ()
    dns: str | None = None
    """Like `route`, this is the command's setting, which need not be the tunnel's."""


@dataclass(frozen=True)
class ForwardSpec:
    """A forward as it was asked for. SOCKS has no target, on either side; the name is empty until `named` gives one."""

    kind: ForwardKind
    listen: Endpoint
    target: Target | None
    name: str = ""
    listen_given: bool = field(default=True, compare=False)
    private: PrivateProxy | None = None
    name_given: bool = field(default=True, compare=False)
    """False if `named` has generated the name."""


class _Malformed(Exception):
    """What is wrong with an address; the public parsers add which address it was."""


def parse_gateway(text: str, what: str = "gateway") -> GatewayAddress:
    """Parse `[user@]host[:port]` or `ssh://[user@]host[:port]`. An alias such as `i-0abc::eu-west-1` is a host."""
    try:
        rest = _checked(text)
        is_url = rest.startswith("ssh://")
        if is_url:
            rest = rest.removeprefix("ssh://").removesuffix("/")
        elif "://" in rest:
            raise _Malformed("only ssh:// URLs are understood")
        user, at, place = rest.rpartition("@")
        user = unquote(user) if is_url else user
        if at and (not user or user.startswith("-") or not user.isprintable()):
            raise _Malformed("the user name is empty, starts with '-' or holds a control character")
        host, *ports = [place] if is_ip_address(place) or _has_no_port(place) else _fields(place)
        if len(ports) > 1:
            raise _Malformed("write [user@]host[:port], with an IPv6 address in brackets")
        return GatewayAddress(_alias(host), user or None, _port(ports[0]) if ports else None)
    except _Malformed as problem:
        raise SettingsError(f"Bad {what} {shown(text)}: {problem}.") from None


def parse_gateways(given: object, what: str = "gateway") -> tuple[str, ...]:
    """Each of a list, or of a text with commas, checked. A comma before the first `@` is part of a user's name."""
    if isinstance(given, str) and len(given) <= MAX_ADDRESS and not is_key_text(given):
        user, at, rest = given.partition("@") if "@" in given else ("", "", given)
        first, *others = _SEPARATING_COMMA.split(rest)
        given = [user + at + first, *others]
    texts = cast(Sequence[str], given if isinstance(given, list | tuple) else [given])  # `parse_gateway` checks.
    if not 0 < len(texts) <= MAX_GATEWAYS:
        raise SettingsError(f"Bad {what}: a list has from 1 to {MAX_GATEWAYS} gateways.")
    for text in texts:
        parse_gateway(text, what)
    return tuple(dict.fromkeys(text.strip() for text in texts))


def parse_target(text: str) -> Target:
    """Parse `host:port`, `consul://SERVICE` or the path of a socket on the gateway."""
    spec = parse_forward(text)
    if spec.name or spec.listen_given or spec.target is None:
        raise SettingsError(f"Bad target {shown(text)}: nothing listens here, so write only host:port or a path.")
    return spec.target


def parse_endpoint(text: str) -> Endpoint:
    """Parse a target that cannot be a service."""
    target = parse_target(text)
    if isinstance(target, Service):
        raise SettingsError(f"Bad address {shown(text)}: a service cannot stand here. Write host:port.")
    return target


def parse_forward(text: str, kind: ForwardKind = "local", base: str = "") -> ForwardSpec:
    """Parse a target as typed, or ssh's -R or -D spelling. Sockets on this machine are relative to `base`."""
    try:
        name, rest = _split_name(_checked(text))
        if SERVICE_SCHEME in rest:
            return _service_forward(kind, name, rest, base)
        if "://" in rest:
            raise _Malformed("write host:port, without a scheme")
        if sys.platform == "win32" and re.search(r"(^|:)([A-Za-z]:\\|[A-Za-z]:/.*:|\.+\\|\\\\)", rest):
            raise _Malformed("a socket or a pipe on this machine needs a Unix system, so use a port")
        fields = _fields(rest)
        if kind == "socks" or (kind == "reverse" and rest.isdigit()):
            return ForwardSpec(kind, _listen(fields, base), None, name)
        if fields[-1].startswith(PATH_STARTS):
            target = _socket(fields.pop(), base if kind == "reverse" else None)
        elif len(fields) >= 2 and not fields[-2].isdigit():
            target = Endpoint(_host(fields[-2]), _port(fields[-1]))
            del fields[-2:]
        elif fields[-1].isdigit():
            example = ":".join([*fields[-2:-1], "localhost", fields[-1]])
            side = "this machine" if kind == "reverse" else "the gateway itself"
            raise _Malformed(f"the host is missing; write HOST:PORT, as in {example} for a port on {side}")
        else:
            raise _Malformed("the port is missing; write HOST:PORT, or a socket's path starting with /")
        listen = _listen(fields, None if kind == "reverse" else base) if fields else Endpoint()
        return ForwardSpec(kind, listen, target, name, bool(fields))
    except _Malformed as problem:
        what = {"local": "target", "reverse": "reverse forward", "socks": "SOCKS address"}[kind]
        raise SettingsError(f"Bad {what} {shown(text)}: {problem}.") from None


def parse_listen(text: str, what: str) -> Endpoint:
    """Parse `[address:]port`."""
    try:
        return _tcp_listen(_fields(_checked(text)))
    except _Malformed as problem:
        raise SettingsError(f"Bad {what} {shown(text)}: {problem}.") from None


def named(specs: Sequence[ForwardSpec], taken: Iterable[str] = ()) -> list[ForwardSpec]:
    """Give each spec a name that no other has. Names that were typed or are `taken` never change."""
    used = set(taken)
    for name in (spec.name for spec in specs if spec.name):
        if name in used:
            raise SettingsError(f"Two forwards are named {name!r}. Give one another name with NAME=TARGET.")
        used.add(name)
    result = []
    for spec in specs:
        name = spec.name
        if not name:
            name = stem = _derived_name(spec.target)
            if name in used and isinstance(spec.target, Endpoint) and spec.target.port:
                name = stem = f"{stem}_{spec.target.port}"
            count = 1
            while name in used:
                count += 1
                name = f"{stem}_{count}"
            used.add(name)
        result.append(replace(spec, name=name, name_given=spec.name_given and bool(spec.name)))
    return result


def host_and_port(text: str, default_port: int = 0) -> Endpoint | None:
    """Parse `HOST[:PORT]`, or return None if the text is anything else. An IPv6 address with a port has brackets."""
    match = _HOST_AND_PORT.fullmatch(f"[{text}]" if is_ip_address(text) else text)
    if match and is_host(host := match[1] or match[2]) and (port := int(match[3] or default_port)) < 65536:
        return Endpoint(host, port)
    return None


def is_ip_address(host: str) -> bool:
    """Return whether the text is an IPv4 or IPv6 address, without brackets."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_host(host: str) -> bool:
    """Return whether the text is an IP address, or a name that can be looked up."""
    if not all(0 < len(label) < 64 for label in host.removesuffix(".").split(".")):
        return False  # getaddrinfo would raise UnicodeError, where callers expect OSError
    _, percent, zone = host.partition("%")  # ipaddress lets a zone be any text at all
    return bool(_HOST.fullmatch(host)) or (is_ip_address(host) and (not percent or bool(_HOST.fullmatch(zone))))


def local_path(path: str, base: str = "") -> str:
    """Return the absolute form of a path that was typed in the folder `base`, by default the current one."""
    try:
        return os.path.abspath(os.path.join(base, expand_home(path)))
    except OSError:
        raise SettingsError(
            f"{shown(path)} is relative to a folder that no longer exists. Change to another."
        ) from None


def _derived_name(target: Target | None) -> str:
    if target is None:
        return "socks"
    if isinstance(target, Service):
        return _as_name(target.name, "service")
    if is_ip_address(target.host):
        return f"port{target.port}"
    if target.path:
        return _as_name(os.path.splitext(os.path.basename(target.path))[0], "socket")
    return _as_name(target.host.split(".")[0], "host")


def _as_name(label: str, prefix: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", label.lower()).strip("_")[:40]
    return name if name[:1].isalpha() else f"{prefix}_{name}".rstrip("_")


def _service_forward(kind: ForwardKind, name: str, text: str, base: str) -> ForwardSpec:
    if kind != "local":
        raise _Malformed(f"{SERVICE_SCHEME} is for a target that the gateway connects to")
    place, _, rest = text.partition(SERVICE_SCHEME)
    if place and not place.endswith(":"):
        raise _Malformed(f"write [[ADDRESS:]PORT:]{SERVICE_SCHEME}SERVICE")
    listen = _listen(_fields(place[:-1]), base) if place else Endpoint()
    return ForwardSpec(kind, listen, _service(rest), name, bool(place))


def _service(text: str) -> Service:
    name, _, query = text.partition("?")
    if not _SERVICE.fullmatch(name):
        raise _Malformed(f"write {SERVICE_SCHEME}SERVICE, with no port or path; --consul-addr names the agent")
    filters = parse_qsl(query, keep_blank_values=True)
    datacenters = [value for key, value in filters if key == "dc"]
    if any(key not in ("tag", "dc") or not value for key, value in filters) or len(datacenters) > 1:
        raise _Malformed("the filters are tag=TAG, which may be repeated, and dc=DATACENTER; neither may be empty")
    return Service(name, tuple(value for key, value in filters if key == "tag"), "".join(datacenters))


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise _Malformed(f"it must be a string, not {type(text).__name__}")
    if len(text) > MAX_ADDRESS:
        raise _Malformed(f"it is longer than {MAX_ADDRESS} characters")
    if not text.strip():
        raise _Malformed("it is empty")
    if not text.strip().isprintable() or (is_key_text(text) and not text.startswith("/")):
        raise _Malformed("it is not an address")
    return text.strip()


def _split_name(text: str) -> tuple[str, str]:
    name, equals, rest = text.partition("=")
    if not equals or "/" in name or ":" in name:
        return "", text
    if not _NAME.fullmatch(name):
        raise _Malformed("a name starts with a-z and goes on with up to 63 of a-z, 0-9 and _")
    return name, rest


def _has_no_port(place: str) -> bool:
    """Whether the text after the last colon is a word, in what cannot be a mistyped IPv6 address."""
    return "[" not in place and place.rpartition(":")[2][:1].isalpha() and not re.fullmatch(r"[\da-fA-F:]+", place)


def _fields(text: str) -> list[str]:
    if "[" not in text and ("::" in text or text.count(":") > 3):
        raise _Malformed("there are too many colons; an IPv6 address goes in brackets, as in [::1]:22")
    fields = []
    for match in _FIELD.finditer(text):
        fields.append(match[1])
        if not match[2]:
            break
    return fields


def _host(part: str) -> str:
    if part.startswith("[") and part.endswith("]"):
        part = part[1:-1]
    if not part or part.isdigit():
        raise _Malformed("the host is missing")
    if not is_host(part):
        raise _Malformed("the host is neither a name nor an IP address")
    return part


def _alias(part: str) -> str:
    """Return a gateway's host. In brackets, it may hold a colon or a comma."""
    name = part[1:-1] if part.startswith("[") and part.endswith("]") else part
    if not name:
        raise _Malformed("the host is missing")
    if not _ALIAS.fullmatch(name) or (name == part and "," in name):
        raise _Malformed("the host is neither a name nor an IP address")
    return name


def _port(part: str, lowest: int = 1) -> int:
    if not (part.isascii() and part.isdigit() and lowest <= int(part) <= 65535):
        raise _Malformed(f"a port is a number from {lowest} to 65535")
    return int(part)


def _socket(part: str, base: str | None) -> Endpoint:
    """Return a socket on this machine, relative to `base`, or one on the gateway if `base` is None."""
    if base is not None:
        return Endpoint(path=local_path(part, base))
    if not part.startswith("/"):
        raise _Malformed("a socket on the gateway needs an absolute path, as sshd expands neither ~ nor .")
    return Endpoint(path=part)


def _listen(fields: list[str], base: str | None) -> Endpoint:
    if len(fields) == 1 and fields[0].startswith(PATH_STARTS):
        return _socket(fields[0], base)
    return _tcp_listen(fields, ", or as a path starting with /, ./, ../ or ~/")


def _tcp_listen(fields: list[str], otherwise: str = "") -> Endpoint:
    if len(fields) > 2 or not fields[-1].isdigit():
        raise _Malformed(f"say where to listen as PORT or ADDRESS:PORT{otherwise}")
    if len(fields) == 1:
        return Endpoint(port=_port(fields[0], 0))
    if not fields[0]:  # to ssh this means every interface, but it is also what an unset variable leaves
        raise _Malformed("the listen address is empty; write 0.0.0.0 to listen on every interface")
    return Endpoint("0.0.0.0" if fields[0] == "*" else _host(fields[0]), _port(fields[1], 0))
