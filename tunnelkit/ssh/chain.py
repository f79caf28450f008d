"""The chain of hops to a gateway. Each hop has its own ssh_config, which the tunnel's settings override."""

import shlex
from dataclasses import dataclass, field
from functools import partial

from tunnelkit.config import values
from tunnelkit.config.layers import Source
from tunnelkit.config.plan import NO_FORWARDS, ONE_ATTEMPT, Plan
from tunnelkit.config.settings import HostKeyPolicy, TunnelSettings
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import Endpoint, is_ip_address, parse_gateway
from tunnelkit.model.secrets import masked_address, masked_user, shown
from tunnelkit.ssh.ssh_config.host_config import HostConfig
from tunnelkit.ssh.ssh_config.resolver import resolve

MAX_HOPS = 16
"""The most hops in one chain. A longer one is taken for a ProxyJump that leads in a circle."""
DEFAULT_CONNECT_TIMEOUT = 10.0
"""The seconds for connecting, if neither the settings nor ssh_config give any."""
DEFAULT_KEEPALIVE = 10.0
"""The seconds between keepalives, if neither the settings nor ssh_config give any."""

_OUR_OPTIONS = (NO_FORWARDS, ONE_ATTEMPT)
"""The `-o` options that tunnelkit adds by itself, which a suggested command leaves out."""
_POLICIES: dict[str | None, HostKeyPolicy] = {
    None: "ask",
    "ask": "ask",
    "yes": "strict",
    "accept-new": "accept-new",
    "no": "accept-new",
}


@dataclass(frozen=True)
class Hop:
    """The gateway, or a jump host on the way to it."""

    typed: str
    """The address as the user or a ProxyJump line wrote it. It may hold a password that was typed by mistake."""
    config: HostConfig = field(compare=False)
    settings: TunnelSettings = field(compare=False)
    is_gateway: bool
    jump: str | None
    """The jump hosts before this hop, if they were given in place of those in its own ssh_config."""

    def __str__(self) -> str:
        role = "gateway" if self.is_gateway else "jump host"
        return f"{role} {self.address}" + (f" ({self.alias})" if self.alias != self.config.hostname else "")

    @property
    def label(self) -> str:
        """The address as it was typed, without any password. Status and events show this."""
        return masked_address(self.typed)

    @property
    def alias(self) -> str:
        """The host as it was typed, in lower case, before ssh_config replaced it."""
        return parse_gateway(self.typed).host.lower()

    @property
    def address(self) -> Endpoint:
        """The host and port to connect to."""
        return Endpoint(self.config.hostname, self.config.port)

    @property
    def policy(self) -> HostKeyPolicy:
        """What is done about an unknown host key: `host_key_policy`, or else what StrictHostKeyChecking means."""
        return self.settings.host_key_policy or _POLICIES[self.config.strict_host_key_checking]

    @property
    def connect_timeout(self) -> float:
        """How many seconds the network may take to connect and shake hands."""
        return self.settings.connect_timeout or self.config.connect_timeout or DEFAULT_CONNECT_TIMEOUT

    @property
    def has_connect_timeout(self) -> bool:
        """Whether the user has set a connect timeout, either as a setting or in ssh_config."""
        return bool(self.settings.connect_timeout or self.config.connect_timeout)

    @property
    def user(self) -> str:
        """The user name, as a message may show it."""
        return masked_user(self.config.user)

    def masked(self, text: str) -> str:
        """Return `text` fit for a message, with any password that was typed into the user name hidden."""
        return text.replace(self.config.user, self.user)

    @property
    def keepalive(self) -> float:
        """The seconds between keepalives. Only the setting can switch them off, with 0; ssh_config cannot."""
        given = self.settings.keepalive
        return given if given is not None else self.config.server_alive_interval or DEFAULT_KEEPALIVE

    @property
    def keys(self) -> list[str] | None:
        """The paths or texts of the keys in the `key` setting, or None if it is not set."""
        return None if self.settings.key is None else [key.get_secret_value() for key in self.settings.key]

    @property
    def key_passphrase(self) -> str | None:
        """The `key_passphrase` setting in clear, if it is set."""
        return self.settings.key_passphrase.get_secret_value() if self.settings.key_passphrase else None

    @property
    def password(self) -> str | None:
        """The `password` setting in clear. It is the gateway's, so a jump host never gets it."""
        return self.settings.password.get_secret_value() if self.settings.password and self.is_gateway else None

    @property
    def pins(self) -> list[str]:
        """The fingerprints that this hop is pinned to."""
        return [pin.rpartition("=")[2] for pin in self.settings.host_key if self.is_meant_by(pin)]

    def is_meant_by(self, pin: str) -> bool:
        """Return whether a `host_key` pin is for this hop. A pin that names no host is for the gateway."""
        host = pin.rpartition("=")[0]
        if not host:
            return self.is_gateway
        meant = parse_gateway(host)
        return meant.host in (self.alias, self.config.hostname) and meant.port in (None, self.config.port)

    def trust_command(self, fingerprint: str) -> str:
        """Return the command that records this hop's key where this tunnel would look for it."""
        settings = self.settings
        words = ["tunnelkit", "trust", self.label]
        flags: list[tuple[str, object]] = [
            ("-F", settings.ssh_config),
            ("-J", self.jump and ",".join(map(masked_address, self.jump.split(",")))),
        ]
        if self.is_gateway:
            flags += [("-o", self.masked(option)) for option in settings.ssh_option if option not in _OUR_OPTIONS]
            flags += [("-p", settings.port if settings.port != parse_gateway(self.typed).port else None)]
        if self.config.proxy_jump:  # The jump hosts on the way need a login.
            flags += [("-i", key) for key in self.keys or () if not values.is_inline_key(key)]
            flags += [("--host-key", pin) for pin in settings.host_key if "=" in pin]
        flags += [("--known-hosts", v) for v in settings.known_hosts or () if not values.is_known_hosts_text(v)]
        flags += [("--host-key", fingerprint)]
        return shlex.join(words + [str(word) for flag in flags if flag[1] is not None for word in flag])


def plan_chains(plan: Plan) -> list[list[Hop]]:
    """Return the chain to each of a plan's gateways. Blocks, and raises as `plan_chain` does.

    An `on_demand` tunnel may start offline, and plans its chain again for each dial. So for such a plan, a name that
    cannot be canonicalised is no error here.
    """
    chains = [plan_chain(plan, gateway, may_be_offline=plan.settings.on_demand) for gateway in plan.gateways]
    hops = [hop for chain in chains for hop in chain]
    # Pins under [defaults] serve several tunnels, so there one that matches no hop is no mistake.
    shared = "host_key" in plan.origins and plan.origins["host_key"].source is Source.DEFAULTS
    for pin in plan.settings.host_key:
        if not shared and not any(hop.is_meant_by(pin) for hop in hops):
            raise SettingsError(
                f"The host key pin for {pin.partition('=')[0]} matches no hop. "
                f"The hops are: {', '.join(f'{hop.alias}:{hop.config.port}' for hop in hops)}."
            )
    return chains


def plan_chain(plan: Plan, gateway: str, may_be_offline: bool = False) -> list[Hop]:
    """Return the hops to `gateway` in the order that they are dialled, with the gateway last.

    Blocks, because it reads ssh_config. Raises SettingsError, and GatewayError for a name that must be canonicalised
    and is not found. With `may_be_offline` such a name is left as it is, and the chain must not be dialled.
    """
    plan = plan.through(gateway)
    settings = plan.settings
    configure = partial(resolve, file=settings.ssh_config, may_be_offline=may_be_offline)
    config = configure(
        parse_gateway(gateway).host,
        options=(*(plan.as_ssh.options if plan.as_ssh else ()), *settings.ssh_option),
        user=settings.user,
        port=settings.port,
        jump=settings.jump,
        command=plan.as_ssh.command if plan.as_ssh else None,
    )
    hops = [Hop(gateway, config, settings, True, settings.jump)]
    while hops[0].config.proxy_jump:
        if len(hops) == MAX_HOPS:
            raise SettingsError(
                f"The way to {masked_address(gateway)} has more than {MAX_HOPS} hops, so ProxyJump leads in a circle. "
                f"Give {hops[0].alias} 'ProxyJump none' in ssh_config."
            )
        # As in ssh, the last jump host is reached through those before it, and the first by its own config.
        *before, typed = hops[0].config.proxy_jump
        address = parse_gateway(typed, "jump host")
        jump = ",".join(before) or None
        config = configure(address.host, user=address.user, port=address.port, jump=jump)
        hops.insert(0, Hop(typed, config, settings, False, jump))
    first = hops[0].config
    if ":" in first.hostname and not (first.proxy_command or is_ip_address(first.hostname)):
        raise SettingsError(
            f"Bad gateway {shown(first.hostname)}: a port is a number from 1 to 65535. "
            "If this is an alias, give it a HostName or a ProxyCommand in ssh_config."
        )
    return hops
