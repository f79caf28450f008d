"""CanonicalizeHostname and its kin: from the name that was given to the one that DNS knows the host by."""

import re
import socket
from contextlib import suppress

from tunnelkit.errors import GatewayError
from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import keywords, network, values
from tunnelkit.ssh.ssh_config.host_options import HostOptions

_DEFAULT_MAX_DOTS = 1  # This is ssh's default.

# ssh never adds a domain to a name like this, even if it is not a valid address.
_LIKE_AN_ADDRESS = re.compile(r".*[%:].*|[0-9.]+")


def is_enabled(options: HostOptions) -> bool:
    """Return whether canonicalisation is on. If so, the files are read twice, even if the name stays as it is."""
    return options.first(keywords.CANONICALIZE_HOSTNAME, "no") != "no"


def final_host(options: HostOptions) -> str:
    """Return the host's name after the first pass over the files. Raises GatewayError where ssh gives up on a name.

    Where ssh goes on with a name that does not resolve, this marks the `options` as provisional.
    """
    host = options.host()
    if address := _usual_form(host):
        return address
    if not _LIKE_AN_ADDRESS.fullmatch(host):
        host = values.lower_ascii(host)

    # Behind a proxy a name may mean something else than it does here, so only `always` looks it up.
    is_direct = (
        not options.first(keywords.PROXY_JUMP) and options.first(keywords.PROXY_COMMAND, "none").lower() == "none"
    )
    always = options.first(keywords.CANONICALIZE_HOSTNAME) == "always"
    if not is_enabled(options) or not (is_direct or always):
        return host

    family = options.first(keywords.ADDRESS_FAMILY) or "any"
    candidates = _candidates(options, host)
    if candidates is not None:
        for name in candidates:
            # The final dot keeps the system's own search domains out of the lookup.
            if target := network.look_up(f"{name}.", family):
                return _follow_cname(options, name, target)
        if not options.first(keywords.CANONICALIZE_FALLBACK_LOCAL, True):
            raise GatewayError(
                f"Cannot resolve {host}: tried {', '.join(candidates) or 'no name, as CanonicalDomains is empty'}, and "
                f"CanonicalizeFallbackLocal at {options.origins()[keywords.CANONICALIZE_FALLBACK_LOCAL]} allows no "
                "other. Check the name, CanonicalDomains and the network."
            )

    # The system's search rules now apply, and may still lead to a permitted CNAME.
    if target := network.look_up(host, family):
        return _follow_cname(options, host, target)
    if options.first(keywords.CANONICALIZE_PERMITTED_CNAMES, []) and is_direct:
        raise GatewayError(f"Cannot resolve {host}. Check the name, CanonicalDomains and the network.")
    options.is_provisional = is_direct
    return host


def _candidates(options: HostOptions, host: str) -> list[str] | None:
    """Return the full names to try, in order, or None for a name that ssh does not complete, which is no failure."""
    if _LIKE_AN_ADDRESS.fullmatch(host):
        return None
    if host.endswith("."):
        return [host.removesuffix(".")]
    if host.count(".") > options.first(keywords.CANONICALIZE_MAX_DOTS, _DEFAULT_MAX_DOTS):
        return None
    return [f"{host}.{domain}" for domain in options.first(keywords.CANONICAL_DOMAINS, [])]


def _follow_cname(options: HostOptions, name: str, target: str) -> str:
    """Return `target` if a rule lets it replace `name`. It comes from the network, so it must be a plain domain."""
    if not values.is_domain(target):
        return name
    target = target.removesuffix(".")
    for sources, targets in options.first(keywords.CANONICALIZE_PERMITTED_CNAMES, []):
        # ssh lowers the case of the rules and not that of the target, so a capital matches only a wildcard.
        if matches(name, sources) and matches(target, targets):
            return target.lower()
    return name


def _usual_form(host: str) -> str | None:
    """Return an address as the system prints it, such as 127.0.0.1 for 127.1, or None if `host` is not an address."""
    address, percent, zone = host.partition("%")
    with suppress(OSError, ValueError):
        return socket.inet_ntop(socket.AF_INET6, socket.inet_pton(socket.AF_INET6, address)) + percent + zone
    # inet_aton ignores whatever follows a space.
    if " " not in host:
        with suppress(OSError, ValueError):
            return socket.inet_ntoa(socket.inet_aton(host))
    return None
