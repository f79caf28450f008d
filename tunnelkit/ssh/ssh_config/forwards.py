"""The parsers of LocalForward, RemoteForward, DynamicForward and PermitRemoteOpen.

A forward is read in two steps, as in ssh. Every line is split into a `ForwardText`, but only the lines that apply to
the host are given to `parse`, because they may use variables that are set only for that host.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tunnelkit.ssh.ssh_config import values
from tunnelkit.ssh.ssh_config.syntax import Invalid, Line
from tunnelkit.ssh.ssh_config.tokens import expand_variables

# A field is in brackets, or runs to the next colon that has no backslash before it.
_FIELD = re.compile(r"(?:\[(?P<bracketed>[^\]]*)\]|(?!\[)(?P<plain>(?:\\.|[^:\\])*+))(?::|\Z)")
_PERMISSION = re.compile(r"(?:\[(?P<bracketed>[^\]]*)\]|(?!\[)(?P<plain>[^:/]*)):(?P<port>.*)")


class ForwardEnds(NamedTuple):
    """Both ends of a forward, each in the command line's spelling. A SOCKS proxy has no target."""

    listen: str
    target: str | None

    def __str__(self) -> str:
        return self.listen if self.target is None else f"{self.listen}:{self.target}"


class ForwardText(NamedTuple):
    """A line's words, joined with colons as on the command line, and whether they must include a target."""

    text: str
    needs_target: bool


def local_line(line: Line) -> ForwardText:
    """Read a LocalForward line."""
    return ForwardText(":".join(values.words(line, 2)), needs_target=True)


def remote_line(line: Line) -> ForwardText:
    """Read a RemoteForward line, which asks for a SOCKS proxy if it has no target."""
    # ssh takes an empty second word as no target.
    if line.words[1:] == [""]:
        return ForwardText(line.words[0], needs_target=False)
    words = values.words(line, 2)
    text = ":".join(words)
    # One word is a SOCKS proxy's `[host:]port`, unless it has more fields and so is the spelling of -R.
    return ForwardText(text, needs_target=len(words) == 2 or len(split_fields(text)) > 2)


def dynamic_line(line: Line) -> ForwardText:
    """Read a DynamicForward line."""
    return ForwardText(values.word(line), needs_target=False)


def parse(written: ForwardText, expand_path: Callable[[str], str]) -> ForwardEnds:
    """Parse a forward as ssh does: by the number of its fields, and by which of them hold a `/` and so are paths.

    Raises Invalid.
    """
    needs_target = written.needs_target

    def path(field: str) -> str:
        return _bracketed(expand_path(field), ":")

    def listen(field: str) -> str:
        return path(field) if "/" in field else str(values.port(field, lowest=0))

    def listen_on(host: str, port: str) -> str:
        return f"{_bracketed(host or '*', ':/')}:{values.port(port, lowest=0)}"

    def target(host: str, port: str) -> str:
        return f"{_bracketed(host, ':/')}:{values.port(port)}"

    match split_fields(expand_variables(written.text)):
        case [first] if not needs_target:
            return ForwardEnds(listen(first), None)
        case [first, socket] if "/" in socket:
            return ForwardEnds(listen(first), path(socket))
        case [host, port] if not needs_target:
            return ForwardEnds(listen_on(host, port), None)
        case [host, port, socket] if needs_target and "/" in socket and "/" not in host:
            return ForwardEnds(listen_on(host, port), path(socket))
        case [first, to_host, to_port] if needs_target:
            return ForwardEnds(listen(first), target(to_host, to_port))
        case [host, port, to_host, to_port] if needs_target:
            return ForwardEnds(listen_on(host, port), target(to_host, to_port))
    example = "8080 web:80" if needs_target else "1080 or 127.0.0.1:1080"
    raise Invalid(f"needs a value like {example}, with IPv6 in brackets.")


def split_fields(text: str) -> list[str]:
    """Return the fields between colons, without brackets and backslashes. There are none if `text` is malformed."""
    fields = []
    position = 0
    while position < len(text):
        found = _FIELD.match(text, position)
        if not found:
            return []
        fields.append(found["bracketed"] or re.sub(r"\\(.)", r"\1", found["plain"] or ""))
        position = found.end()
    return fields


def _bracketed(field: str, special: str) -> str:
    """Put brackets around a field that would otherwise be lost, split or taken for a path."""
    return f"[{field}]" if not field or any(character in field for character in special) else field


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
    if tuple(entries) == ("any",):
        return True
    for found in filter(None, map(_PERMISSION.fullmatch, entries)):
        permitted_host = found["bracketed"] or found["plain"]
        if permitted_host in ("*", host) and found["port"] in ("*", str(port)):
            return True
    return False
