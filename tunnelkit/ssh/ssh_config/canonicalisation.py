"""CanonicalizeHostname and its kin: from the name that was given to the one that DNS knows the host by."""

import re
import socket
from contextlib import suppress

from tunnelkit.errors import GatewayError
from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import network, values
from tunnelkit.ssh.ssh_config.host_options import HostOptions

# ssh never adds a domain to a name like this, even if it is not a valid address.
_LIKE_AN_ADDRESS = re.compile(r".*[%:].*|[0-9.]+")


def final_host(options: HostOptions) -> str:
    """Return the host's name after the first pass over the files. Raises GatewayError where ssh gives up on a name."""
    host = options.host()
    if address := _usual_form(host):
        return address
    if not _LIKE_AN_ADDRESS.fullmatch(host):
        host = values.lower_ascii(host)

    # Behind a proxy a name may mean something else than it does here, so only `always` looks it up.
    is_direct = not options["ProxyJump"] and not options["ProxyCommand"]
    if options["CanonicalizeHostname"] != "always" and not (options["CanonicalizeHostname"] == "yes" and is_direct):
        return host

    family = options["AddressFamily"]
    candidates = _candidates(options, host)
    if candidates is not None:
        for name in candidates:
            # The final dot keeps the system's own search domains out of the lookup.
            if target := network.look_up(f"{name}.", family):
                return _follow_cname(options, name, target)
        if not options["CanonicalizeFallbackLocal"]:
            raise GatewayError(
                f"Cannot resolve {host}: tried {', '.join(candidates) or 'no name, as CanonicalDomains is empty'}, and "
                f"CanonicalizeFallbackLocal at {options.origins['CanonicalizeFallbackLocal']} allows no "
                "other. Check the name, CanonicalDomains and the network."
            )

    # The system's search rules now apply, and may still lead to a permitted CNAME.
    if target := network.look_up(host, family):
        return _follow_cname(options, host, target)
    if options["CanonicalizePermittedCNAMEs"] and is_direct:
        raise GatewayError(f"Cannot resolve {host}. Check the name, CanonicalDomains and the network.")
    return host


def _candidates(options: HostOptions, host: str) -> list[str] | None:
    """Return the full names to try, in order, or None for a name that ssh does not complete, which is no failure."""
    if _LIKE_AN_ADDRESS.fullmatch(host):
        return None
    if host.endswith("."):
        return [host.removesuffix(".")]
    if host.count(".") > options["CanonicalizeMaxDots"]:
        return None
    return [f"{host}.{domain}" for domain in options["CanonicalDomains"]]


def _follow_cname(options: HostOptions, name: str, target: str) -> str:
    """Return `target` if a rule lets it replace `name`. It comes from the network, so it must be a plain domain."""
    if not values.is_domain(target):
        return name
    target = target.removesuffix(".")
    for sources, targets in options["CanonicalizePermittedCNAMEs"]:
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
