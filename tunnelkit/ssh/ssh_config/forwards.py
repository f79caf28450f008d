"""The parsers of LocalForward, RemoteForward, DynamicForward and PermitRemoteOpen.

A forward is read in two steps, as in ssh. Every line is split into a `ForwardText`, but only the lines that apply to
the host are given to `parse`, because they may use variables that are set only for that host.
"""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from tunnelkit.model.addresses import EVERY_ADDRESS, Endpoint, ForwardKind, ForwardSpec
from tunnelkit.ssh.ssh_config import values
from tunnelkit.ssh.ssh_config.syntax import Invalid, Line
from tunnelkit.ssh.ssh_config.tokens import expand_variables

# A field is in brackets, or runs to the next colon that has no backslash before it.
_FIELD = re.compile(r"(?:\[(?P<bracketed>[^\]]*)\]|(?!\[)(?P<plain>(?:\\.|[^:\\])*+))(?::|\Z)")
_PERMISSION = re.compile(r"(?:\[(?P<bracketed>[^\]]*)\]|(?!\[)(?P<plain>[^:/]*)):(?P<port>.*)")


class ForwardText(NamedTuple):
    """A line's kind, its words joined with colons as on the command line, and whether they need a target."""

    kind: ForwardKind
    text: str
    needs_target: bool


def local_line(line: Line) -> ForwardText:
    """Read a LocalForward line."""
    return ForwardText("local", ":".join(values.words(line, 2)), needs_target=True)


def remote_line(line: Line) -> ForwardText:
    """Read a RemoteForward line, which asks for a SOCKS proxy if it has no target."""
    words = line.words[:1] if line.words[1:] == [""] else values.words(line, 2)  # ssh takes an empty target as none.
    text = ":".join(words)
    # One word is a SOCKS proxy's `[host:]port`, unless it has more fields and so is the spelling of -R.
    return ForwardText("reverse", text, needs_target=len(words) == 2 or len(_split_fields(text)) > 2)


def dynamic_line(line: Line) -> ForwardText:
    """Read a DynamicForward line."""
    return ForwardText("socks", values.word(line), needs_target=False)


def parse(written: ForwardText, expand_path: Callable[[str], str]) -> ForwardSpec:
    """Parse a forward as ssh does: by the number of its fields, and by which of them hold a `/` and so are paths.

    Raises Invalid.
    """
    kind, text, needs_target = written

    def end(*fields: str, is_target: bool = False) -> Endpoint:
        if len(fields) == 1 and "/" in fields[0]:
            return Endpoint(path=expand_path(fields[0]))
        if is_target:
            return Endpoint(fields[0], values.port(fields[1]))
        return Endpoint((fields[0] or EVERY_ADDRESS) if len(fields) == 2 else "", values.port(fields[-1], lowest=0))

    match _split_fields(expand_variables(text)):
        case [listen, path] if "/" in path:
            # ssh takes a DynamicForward that ends in a socket's path as a local forward to that socket.
            return ForwardSpec("local" if kind == "socks" else kind, end(listen), end(path))
        case [_] | [_, _] as fields if not needs_target:
            return ForwardSpec(kind, end(*fields), None)
        case [host, port, path] if needs_target and "/" in path and "/" not in host:
            return ForwardSpec(kind, end(host, port), end(path))
        case [_, _, _] | [_, _, _, _] as fields if needs_target:
            return ForwardSpec(kind, end(*fields[:-2]), end(*fields[-2:], is_target=True))
    example = "8080 web:80" if needs_target else "1080 or 127.0.0.1:1080"
    raise Invalid(f"needs a value like {example}, with IPv6 in brackets.")


def _split_fields(text: str) -> list[str]:
    """Return the fields between colons, without brackets and backslashes. There are none if `text` is malformed."""
    found = list(_FIELD.finditer(text))[:-1]  # The last match is the empty one at the end of the text.
    if "".join(field[0] for field in found) != text:
        return []
    return [field["bracketed"] or re.sub(r"\\(.)", r"\1", field["plain"] or "") for field in found]


def permissions(line: Line) -> tuple[str, ...]:
    """Parse the entries of PermitRemoteOpen, with each service's name replaced by its port."""
    entries = values.words(line)
    if not {"any", "none"} & {entry.lower() for entry in entries}:
        return tuple(map(_permission, entries))
    if len(entries) > 1:
        raise Invalid("takes `any` or `none` only on its own. Remove it, or the other entries.")
    return (entries[0].lower(),)


def _permission(entry: str) -> str:
    found = _PERMISSION.fullmatch(entry)
    if not found:
        raise Invalid("needs `any`, `none`, or entries like web:80, web:* and [::1]:80.")
    if found["port"] == "*":
        return entry
    return entry[: found.start("port")] + str(values.port(found["port"]))


def permits_remote_open(entries: Sequence[str], host: str, port: int) -> bool:
    """Return whether `HostConfig.permit_remote_open` lets a client of a SOCKS proxy on the gateway reach this target.

    As in ssh, the host is compared as the client wrote it, with no lookup and no folding of case. `*` stands for a
    whole host or a whole port, and is not a pattern.
    """
    permitted = {
        (found["bracketed"] or found["plain"], found["port"]) for found in map(_PERMISSION.fullmatch, entries) if found
    }
    return "any" in entries or not permitted.isdisjoint(product(("*", host), ("*", str(port))))
