"""How a program finds its way to a forward: the members that async and blocking tunnels share."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Generic, TypeVar

from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.status import ForwardStatus, listener_of, url_of


class Addressed:
    """A forward's name and where it listens. For a reverse forward, that is on the gateway."""

    def __init__(self, status: ForwardStatus) -> None:
        self.name = status.name
        self.kind = status.kind
        self.target = status.target
        self._listen = listener_of(status)

    def __repr__(self) -> str:
        return f"<forward {self.name} {self.address} -> {self.target or 'SOCKS'}>"

    @property
    def address(self) -> str:
        """`host:port`, or the path of a unix socket."""
        return str(self._listen)

    @property
    def host(self) -> str:
        """An address that can be dialled, so never 0.0.0.0."""
        return self._tcp().host

    @property
    def port(self) -> int:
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
    """A tunnel has no forward of that name."""

    __str__ = SettingsError.__str__  # KeyError would put the message in quotes.


class HasForwards(Generic[F]):
    """A tunnel's forwards by name, and the address of the only one."""

    _forwards: dict[str, F]

    @property
    def forwards(self) -> Mapping[str, F]:
        """The forwards by name, in the order that they were added."""
        return MappingProxyType(self._forwards)

    def __getitem__(self, name: str) -> F:
        if name not in self._forwards:
            raise NoSuchForward(f"No forward is named {name!r}. There are: {', '.join(self._forwards) or 'none'}.")
        return self._forwards[name]

    def __contains__(self, name: object) -> bool:
        return name in self._forwards

    @property
    def address(self) -> str:
        """That of the only forward. With none or several, this and `host`, `port` and `url` raise SettingsError."""
        return self._only().address

    @property
    def host(self) -> str:
        return self._only().host

    @property
    def port(self) -> int:
        return self._only().port

    @property
    def url(self) -> str:
        return self._only().url

    def _only(self) -> F:
        forwards = list(self._forwards.values())
        if not forwards:
            raise SettingsError("This tunnel has no forward. Give a target, as in open(gateway, 'host:port').")
        if len(forwards) > 1:
            names = ", ".join(self._forwards)
            raise SettingsError(f"This tunnel has several forwards: {names}. Pick one: tunnel[{forwards[0].name!r}].")
        return forwards[0]
