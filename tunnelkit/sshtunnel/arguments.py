"""Arguments that have more than one spelling: deprecated names, and those with a singular and a plural."""

import warnings
from collections.abc import Sequence
from typing import TypeVar, cast

from tunnelkit.sshtunnel.addresses import HostPort, check_address, check_host, check_port

T = TypeVar("T")

_CALLER = 3
"""The stack level of the program's own line: above the function here, and the public one that called it."""


def take_deprecated(extra: dict[str, object], old_name: str, new_name: str, new_value: T) -> T:
    """Return the value given under either name, and remove the old name from `extra`. Both at once is a ValueError."""
    if old_name not in extra:
        return new_value
    warnings.warn(f"'{old_name}' is deprecated. Use '{new_name}'.", DeprecationWarning, stacklevel=_CALLER)
    if new_value:
        raise ValueError(f"'{old_name}' is an old name for '{new_name}'. Give only one of them.")
    return cast(T, extra.pop(old_name))


def split_gateway(gateway: HostPort | str | None, extra: dict[str, object]) -> tuple[str, int | None]:
    """Return the gateway's host, and its port if one was given. A bare host takes `ssh_port` out of `extra`."""
    if isinstance(gateway, tuple):
        check_address(gateway)
        return (gateway[0], gateway[1] or None)
    check_host(gateway)
    given = extra.pop("ssh_port", None)
    port = int(cast(int | str, given or 0))  # A port often comes from the environment, as a string.
    check_port(port)
    return (str(gateway), port or None)


def one_or_many(name: str, one: T | None, many: Sequence[T] | None) -> list[T]:
    """Return the addresses given as the argument `name` or as its plural. Both at once is a ValueError."""
    if one and many:
        raise ValueError(f"Give either '{name}' or '{name}es', not both.")
    return [one] if one else list(many or ())


def refuse_unknown(extra: dict[str, object]) -> None:
    """Raise ValueError if any argument is left. Only names are shown, as a misspelt one may hold a password."""
    if "ssh_port" in extra:
        raise ValueError("The gateway's address has a port already. Leave out 'ssh_port', or give only the host.")
    if extra:
        raise ValueError(f"There is no such argument: {', '.join(extra)}.")
