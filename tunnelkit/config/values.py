"""Parsers for the values of settings.

Each takes a value as Python, TOML, a flag or a variable gives it, and returns plain data that JSON can
carry. Each raises ValueError saying what was expected, never what was given: that may be a secret.
"""

import base64
import hashlib
import ipaddress
import math
import os
import re
from collections.abc import Callable
from datetime import timedelta

import webencodings

from tunnelkit.model.addresses import host_and_port, is_host, parse_gateway
from tunnelkit.model.routes import DNS_PORT, parse_route
from tunnelkit.model.secrets import is_key_text

MAX_VALUE = 32 * 1024 * 1024  # known_hosts lines are the only long ones
MAX_ITEMS = 1000

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = r"(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9}) ?(ms|s|m|h|d)"
_PUBLIC_KEY = re.compile(r"(?:^|\s)(?:ssh|ecdsa|sk)-[\w@.-]+\s+(AAAA[A-Za-z0-9+/]+=*)(?:\s|$)")


def text(value: object) -> str:
    """Return any text, from a string, a path or bytes."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bytes):
        value = webencodings.decode(value, "utf-8")[0]
    if not isinstance(value, str):
        raise ValueError(f"expected text in quotes, not {type(value).__name__}")
    if len(value) > MAX_VALUE or "\0" in value:
        raise ValueError("the text is too long, or holds a NUL character")
    return value


def word(value: object) -> str:
    """Return one line of text, stripped. Key text is refused, because values of this kind are shown."""
    result = text(value).strip()
    if not result or not result.isprintable() or is_key_text(result):
        raise ValueError("expected one line of text that is not empty")
    return result


def config_file(value: object) -> str:
    """Return the path of an ssh_config file, or `none`."""
    path = word(value)
    return "none" if path.lower() == "none" else path


def url(value: object) -> str:
    """Return an address with no login or query in it, so that it may be shown. Its user takes it apart."""
    spelling = word(value)
    if re.search(r"[@?#\s]", spelling):
        raise ValueError("expected host:port or a URL, with no login or query")
    return spelling


def boolean(value: object) -> bool:
    """Return a switch, from true, yes, on, 1 or their opposites."""
    spelling = str(value).strip().lower()
    if spelling not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return spelling in ("true", "yes", "on", "1")


def integer(lowest: int, highest: int) -> Callable[[object], int]:
    """Return a parser of whole numbers from `lowest` to `highest`."""

    def parse(value: object) -> int:
        digits = str(value).strip()
        if not (re.fullmatch(r"[0-9]{1,12}", digits) and lowest <= int(digits) <= highest):
            raise ValueError(f"expected a whole number from {lowest} to {highest}")
        return int(digits)

    return parse


def retries(value: object) -> int | str:
    """Return a count, or `forever`."""
    if str(value).strip().lower() == "forever":
        return "forever"
    try:
        return integer(0, 10**9)(value)
    except ValueError as problem:
        raise ValueError(f"{problem}, or forever") from None


def duration(value: object) -> float:
    """Return seconds, from a number, a timedelta, or text such as 10, 500ms, 2m or 1h30m."""
    spelling = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
    if re.fullmatch(f"(?:{_DURATION} ?){{1,5}}", spelling):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION, spelling))
    else:
        try:
            seconds = float(spelling)
        except ValueError:
            seconds = math.nan
    if not 0 <= seconds <= 366 * 86400:
        raise ValueError("expected a duration such as 10, 10s or 2m, of at most a year")
    return seconds


def timeout(value: object) -> float:
    """Return a `duration` that is above zero."""
    seconds = duration(value)
    if not seconds:
        raise ValueError("expected a duration above zero, such as 10, 10s or 2m")
    return seconds


def size(value: object) -> int:
    """Return bytes, from a number or text such as 512K or 64MiB. Units are powers of 1024."""
    match = re.fullmatch(r"([0-9]{1,12}) ?(?:([kmg])i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("expected a size such as 64MiB")
    return int(match[1]) << {None: 0, "k": 10, "m": 20, "g": 30}[match[2]]


def choice(*options: str) -> Callable[[object], str]:
    """Return a parser that takes one of these `options`, in any case and with `_` for `-`."""

    def parse(value: object) -> str:
        spelling = str(value).strip().lower().replace("_", "-")
        if spelling not in options:
            raise ValueError(f"expected one of {', '.join(options)}")
        return spelling

    return parse


def several(
    parse: Callable[[object], str], separators: str = r"[,\s]+", whole: Callable[[str], bool] = lambda _: False
) -> Callable[[object], tuple[str, ...]]:
    """Return a parser of lists. It splits one string at `separators`, unless `whole` says that it is one value."""

    def parse_list(value: object) -> tuple[str, ...]:
        if isinstance(value, str) and value.strip() and not whole(value):
            value = [item for item in re.split(separators, value) if item.strip()] or [""]
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > MAX_ITEMS:
            raise ValueError(f"expected at most {MAX_ITEMS} values")
        return tuple(parse(item) for item in items)

    return parse_list


def key(value: object) -> str:
    """Return a private key's text as it is, or its path stripped."""
    result = text(value)
    if not result.strip():
        raise ValueError("expected a path or key text, but the value is empty")
    return result if is_inline_key(result) else result.strip()


def is_inline_key(value: str) -> bool:
    """Return whether a `key` is the key itself (or, by mistake, its public half) and not a path."""
    return is_key_text(value) or bool(_PUBLIC_KEY.search(value))


def is_known_hosts_text(value: str) -> bool:
    """Return whether a `known_hosts` value is lines and not a path. An empty one counts as lines, and trusts nobody."""
    return not value.strip() or " AAAA" in value.replace("\t", " ") or value.startswith("#") or is_key_text(value)


def fingerprint(blob: bytes) -> str:
    """Return the SHA256 fingerprint of a public key in wire format, as ssh prints it."""
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def key_id(value: object) -> str:
    """Return a fingerprint, from a fingerprint or a public key."""
    spelling = text(value).strip().strip("\"'")
    if re.fullmatch(r"SHA256:[A-Za-z0-9+/]{43}=?", spelling):
        return spelling.rstrip("=")
    found = _PUBLIC_KEY.search(spelling[:16384])
    if not found or len(found[1]) % 4:
        raise ValueError("expected SHA256: and 43 characters, as `ssh-keygen -l` prints, or a public key")
    return fingerprint(base64.b64decode(found[1]))


def pin(value: object) -> str:
    """Return `[HOST=]SHA256:…`, from that or from `[HOST=]PUBLIC KEY`."""
    match = re.fullmatch(r"\s*(?!SHA256:)([^\s=]+)=(.+)", text(value), re.DOTALL)
    if not match:
        return key_id(value)
    parse_gateway(match[1], "host in a pin")
    return f"{match[1].lower()}={key_id(match[2])}"


def agent_key(value: object) -> str:
    """Return a fingerprint, or the path of a public key."""
    spelling = word(value)
    return key_id(spelling) if spelling.startswith("SHA256:") or _PUBLIC_KEY.search(spelling) else spelling


def network(value: object) -> str:
    """Return a network in its normal spelling. An address counts as a network of one."""
    try:
        return str(ipaddress.ip_network(word(value), strict=False))
    except ValueError:
        raise ValueError("expected an address or a network, such as 10.0.0.0/8") from None


def proxy_password(value: object) -> str:
    """Return a password that SOCKS5 can carry. An empty one is refused, because it would leave the proxy open."""
    password = text(value)
    if not 0 < len(password.encode(errors="replace")) <= 255:
        raise ValueError("expected from 1 to 255 bytes")
    return password


def route(value: object) -> str:
    """A route, in its normal spelling."""
    return parse_route(word(value))


def dns_server(value: object) -> str:
    """`HOST:PORT`, from that or from a host alone."""
    server = host_and_port(word(value), DNS_PORT)
    if server is None or not server.port or server.host.isdigit():
        raise ValueError("expected HOST or HOST:PORT, such as 10.0.0.2 or 127.0.0.1:8600")
    return str(server)


def bind_address(value: object) -> str:
    """Return an address to listen on, without a port. `*` means 0.0.0.0."""
    host = word(value).removeprefix("[").removesuffix("]")
    if host != "*" and (host.isdigit() or not is_host(host)):
        raise ValueError("expected an address without a port, such as 127.0.0.1 or 0.0.0.0")
    return "0.0.0.0" if host == "*" else host


def jump(value: object) -> str:
    """Return jump hosts joined by commas, or `none`."""
    hops = several(word)(value)
    for hop in hops:
        parse_gateway(hop, "jump host")
    return ",".join(hops) or "none"


def address(value: object) -> str:
    """Return the text of a forward. A bare port may be given as a number."""
    return word(str(value) if type(value) is int else value)
