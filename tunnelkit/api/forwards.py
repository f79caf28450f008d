"""The base classes that async and blocking tunnels share, for looking up a forward and its address."""

import contextlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Generic, TypeVar, get_args

from tunnelkit.config.plan import Plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import Endpoint, ForwardKind, ForwardSpec, parse_forward, parse_target
from tunnelkit.model.status import ForwardStatus, listener_of, url_of
from tunnelkit.run.variables import shared, variables


def spec_of(target: str, kind: ForwardKind) -> ForwardSpec:
    """Parse the arguments of a tunnel's `forward`. Raises SettingsError."""
    if kind not in get_args(ForwardKind):
        raise SettingsError("The kind of a forward is 'local', 'reverse' or 'socks'.")
    return parse_forward(target, kind)


class Addressed:
    """A forward's name and where it listens. For a reverse forward, that is on the gateway."""

    def __init__(self, status: ForwardStatus) -> None:
        self.name = status.name
        """The name that was given as `NAME=`, or made from the target."""
        self.kind = status.kind
        """`local`, `reverse` or `socks`."""
        self.target = status.target
        """Where the forward leads, or None for a proxy, whose clients choose."""
        self._status = status
        self._listen = listener_of(status)

    def __repr__(self) -> str:
        return f"<forward {self.name} {self.address} -> {self.target or 'SOCKS'}>"

    @property
    def address(self) -> str:
        """`host:port`, or the path of a unix socket."""
        return str(self._listen)

    @property
    def host(self) -> str:
        """The host to connect to, which is never a wildcard such as 0.0.0.0. Raises SettingsError for a unix socket."""
        return self._tcp().host

    @property
    def port(self) -> int:
        """The port. For a unix socket this raises SettingsError, as do `host` and `url`."""
        return self._tcp().port

    @property
    def url(self) -> str:
        """`http://host:port`, or `socks5h://host:port` for a SOCKS proxy."""
        return url_of(self.kind, self._tcp())

    def _tcp(self) -> Endpoint:
        if self._listen.path:
            raise SettingsError(f"The forward {self.name} is a unix socket, with no host or port. Use its address.")
        return self._listen


F = TypeVar("F", bound=Addressed)


class NoSuchForward(SettingsError, KeyError):
    """A tunnel has no forward of that name, nor exactly one that leads to that target."""

    __str__ = SettingsError.__str__  # KeyError would put the message in quotes.


class HasForwards(Generic[F]):
    """The base of both tunnel classes. It looks forwards up, and gives the address of a tunnel that has only one."""

    _plan: Plan
    _forwards: dict[str, F]

    @property
    def forwards(self) -> Mapping[str, F]:
        """The forwards by name, in the order that they were added."""
        return MappingProxyType(self._forwards)

    @property
    def environ(self) -> dict[str, str]:
        """The variables that `tunnelkit env` prints: TUNNEL_<NAME>_HOST, _PORT and _ADDRESS for each forward.

        A tunnel from an entry of tunnelkit.toml also has that entry's `env` table, which is read from the file each
        time. Raises SettingsError if that fails.
        """
        return variables(self._plan, shared(each._status for each in self._forwards.values()))  # noqa: SLF001

    def __getitem__(self, key: str) -> F:
        """Return the forward named `key`, or the only local forward whose target is `key`.

        Otherwise raise NoSuchForward, which is both a SettingsError and a KeyError.
        """
        found = self._find(key)
        if len(found) > 1:
            raise NoSuchForward(f"Several forwards lead to {key}: {', '.join(each.name for each in found)}. Name one.")
        if not found:
            raise NoSuchForward(f"No forward is named {key!r}. There are: {', '.join(self._forwards) or 'none'}.")
        return found[0]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and len(self._find(key)) == 1

    @property
    def address(self) -> str:
        """The `address` of the only forward.

        If the tunnel has no forward or several, this raises SettingsError, as do `host`, `port` and `url`.
        """
        return self._only().address

    @property
    def host(self) -> str:
        """The `host` of the only forward."""
        return self._only().host

    @property
    def port(self) -> int:
        """The `port` of the only forward."""
        return self._only().port

    @property
    def url(self) -> str:
        """The `url` of the only forward."""
        return self._only().url

    def _find(self, key: str) -> list[F]:
        if key in self._forwards:
            return [self._forwards[key]]
        with contextlib.suppress(SettingsError):
            target = str(parse_target(key))
            return [each for each in self._forwards.values() if each.kind == "local" and each.target == target]
        return []

    def _only(self) -> F:
        forwards = list(self._forwards.values())
        if not forwards:
            raise SettingsError("This tunnel has no forward. Give a target, as in open(gateway, 'host:port').")
        if len(forwards) > 1:
            names = ", ".join(self._forwards)
            raise SettingsError(f"This tunnel has several forwards: {names}. Pick one: tunnel[{forwards[0].name!r}].")
        return forwards[0]
