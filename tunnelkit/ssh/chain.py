"""The hops to a gateway, each with its own ssh_config and our settings laid over it."""

import shlex
from dataclasses import dataclass, field

from tunnelkit.config import values
from tunnelkit.config.layers import Source
from tunnelkit.config.plan import NO_FORWARDS, ONE_ATTEMPT, Plan
from tunnelkit.config.settings import HostKeyPolicy, TunnelSettings
from tunnelkit.errors import SettingsError
from tunnelkit.model.addresses import Endpoint, parse_gateway
from tunnelkit.model.secrets import masked_address, masked_user
from tunnelkit.ssh.ssh_config import HostConfig, resolve

MAX_HOPS = 16
DEFAULT_CONNECT_TIMEOUT = 10.0
DEFAULT_KEEPALIVE = 10.0

_OUR_OPTIONS = (NO_FORWARDS, ONE_ATTEMPT)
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
    config: HostConfig = field(compare=False)
    settings: TunnelSettings = field(compare=False)
    is_gateway: bool
    jump: str | None
    """The jump hosts before it, if they were given and are not those of its own ssh_config."""

    def __str__(self) -> str:
        role = "gateway" if self.is_gateway else "jump host"
        return f"{role} {self.address}" + (f" ({self.alias})" if self.alias != self.config.hostname else "")

    @property
    def label(self) -> str:
        """As it was typed, and as status and events show it."""
        return masked_address(self.typed)

    @property
    def alias(self) -> str:
        return parse_gateway(self.typed).host.lower()

    @property
    def address(self) -> Endpoint:
        return Endpoint(self.config.hostname, self.config.port)

    @property
    def policy(self) -> HostKeyPolicy:
        return self.settings.host_key_policy or _POLICIES[self.config.strict_host_key_checking]

    @property
    def connect_timeout(self) -> float:
        return self.settings.connect_timeout or self.config.connect_timeout or DEFAULT_CONNECT_TIMEOUT

    @property
    def has_connect_timeout(self) -> bool:
        """Whether the user has set one."""
        return bool(self.settings.connect_timeout or self.config.connect_timeout)

    @property
    def user(self) -> str:
        """The user name, as a message may show it."""
        return masked_user(self.config.user)

    def masked(self, text: str) -> str:
        """Text that may quote the user name, as a message may show it."""
        return text.replace(self.config.user, self.user)

    @property
    def keepalive(self) -> float:
        given = self.settings.keepalive
        return given if given is not None else self.config.server_alive_interval or DEFAULT_KEEPALIVE

    @property
    def keys(self) -> list[str] | None:
        """The `key` setting: paths, or the text of keys."""
        return None if self.settings.key is None else [key.get_secret_value() for key in self.settings.key]

    @property
    def key_passphrase(self) -> str | None:
        return self.settings.key_passphrase.get_secret_value() if self.settings.key_passphrase else None

    @property
    def password(self) -> str | None:
        """The `password` setting is the gateway's, and never goes to a jump host."""
        return self.settings.password.get_secret_value() if self.settings.password and self.is_gateway else None

    @property
    def pins(self) -> list[str]:
        """The fingerprints that this hop is pinned to."""
        return [pin.rpartition("=")[2] for pin in self.settings.host_key if self.is_meant_by(pin)]

    def is_meant_by(self, pin: str) -> bool:
        host = pin.rpartition("=")[0]
        if not host:
            return self.is_gateway
        meant = parse_gateway(host)
        return meant.host in (self.alias, self.config.hostname) and meant.port in (None, self.config.port)

    def trust_command(self, fingerprint: str) -> str:
        """The command that records this hop's key where this tunnel would look for it."""
        settings = self.settings
        words = ["tunnelkit", "trust", self.label]
        flags: list[tuple[str, object]] = [
            ("-F", settings.ssh_config),
            ("-J", self.jump and ",".join(map(masked_address, self.jump.split(",")))),
        ]
        if self.is_gateway:
            flags += [("-o", self.masked(option)) for option in settings.ssh_option if option not in _OUR_OPTIONS]
            flags += [("-p", settings.port if settings.port != parse_gateway(self.typed).port else None)]
        if self.config.proxy_jump:  # the way there takes a login
            flags += [("-i", key) for key in self.keys or () if not values.is_inline_key(key)]
            flags += [("--host-key", pin) for pin in settings.host_key if "=" in pin]
        flags += [("--known-hosts", v) for v in settings.known_hosts or () if not values.is_known_hosts_text(v)]
        flags += [("--host-key", fingerprint)]
        return shlex.join(words + [str(word) for flag in flags if flag[1] is not None for word in flag])


def plan_chains(plan: Plan) -> list[list[Hop]]:
    """For each gateway, the hops in the order that they are dialled, itself last. Blocks: it reads ssh_config."""
    chains = [plan_chain(plan, gateway) for gateway in plan.gateways]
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


def plan_chain(plan: Plan, gateway: str) -> list[Hop]:
    plan = plan.through(gateway)
    settings = plan.settings
    config = resolve(
        parse_gateway(gateway).host,
        file=settings.ssh_config,
        options=settings.ssh_option,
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
        config = resolve(address.host, file=settings.ssh_config, user=address.user, port=address.port, jump=jump)
        hops.insert(0, Hop(typed, config, settings, False, jump))
    return hops
