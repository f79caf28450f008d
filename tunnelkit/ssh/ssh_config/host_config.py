"""The resolver's result, `HostConfig`, and the last step towards it: refusals, defaults and expansion."""

# ruff: noqa: RUF009  (`_keyword` returns a dataclass field)

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import expand_home, home
from tunnelkit.ssh.ssh_config import forwards, keywords, values
from tunnelkit.ssh.ssh_config.host_options import DEFAULT_PORT, HostOptions
from tunnelkit.ssh.ssh_config.known_hosts_command import KnownHostsCommand, parse_known_hosts_command
from tunnelkit.ssh.ssh_config.syntax import Invalid, Line, at
from tunnelkit.ssh.ssh_config.tokens import PROXY_TOKENS
from tunnelkit.ssh.ssh_config.values import flag, number, word

T = TypeVar("T")

_USER_KNOWN_HOSTS = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]


def _keyword(
    spellings: str,
    parser: Callable[[Line], object],
    default: T,
    convert: Callable[[HostOptions, Any], T] = lambda options, value: value,
) -> T:
    """Define a keyword, and declare the field of HostConfig that takes its first value. `default` is ssh's own.

    `parser` checks every line that has the keyword. `convert` is applied only to the value that counts for the host.
    """
    return field(default=default, metadata={"keyword": keywords.define(spellings, parser), "convert": convert})


def _path(options: HostOptions, text: str) -> str | None:
    return None if text.lower() == "none" else options.expand_path(text)


def _at_least_one(options: HostOptions, count: int) -> int:
    if count < 1:
        raise Invalid("must be 1 or more.")
    return count


def _remote_command(options: HostOptions, text: str) -> str | None:
    # The gateway gives this command to a shell, so the names in it are checked as those in a local command are.
    return None if text.lower() in ("", "none") else options.expand_command(text)


@dataclass(frozen=True, kw_only=True)
class HostConfig:
    """One host's ssh_config settings, with tokens, `~` and variables expanded. None means not configured."""

    hostname: str
    """The name after canonicalisation, in lower case, as ssh looks it up in known_hosts."""
    is_provisional: bool
    """Whether canonicalisation found the host under no name. The settings may then differ once there is a network."""
    user: str
    port: int
    origins: Mapping[str, str]
    """Where each keyword, in lower case, was set: `path:line` or `-o`. Those set by -l, -p and -J are left out."""

    # The way to the host.
    proxy_jump: tuple[str, ...]
    """The jump hosts, in the order that they are dialled."""
    proxy_command: str | None
    """The command, ready for a shell."""
    proxy_use_fdpass: bool = _keyword(
        "ProxyUseFdpass", flag, False, lambda options, is_on: is_on and not options.first(keywords.PROXY_JUMP)
    )
    address_family: values.AddressFamily
    bind_address: str | None = _keyword("BindAddress", word, None)
    bind_interface: str | None = _keyword("BindInterface", word, None)
    """The name to give to `interface_addresses`. In ssh, `bind_address` wins if both are set."""
    connection_attempts: int = _keyword("ConnectionAttempts", number, 1, _at_least_one)
    connect_timeout: float | None = _keyword("ConnectTimeout", values.time, None, lambda _, seconds: seconds or None)
    """The time in seconds. It is never 0, which ssh takes as not configured."""
    uses_control_master: bool
    """Whether ssh would share a connection to this host, or look for one to share. tunnelkit does neither."""

    # The link. The six lists of algorithms are as written, for `select_algorithms`.
    server_alive_interval: float | None = _keyword(
        "ServerAliveInterval ProtocolKeepAlives SetupTimeout", values.time, None
    )
    server_alive_count_max: int | None = _keyword("ServerAliveCountMax", number, None)
    compression: bool = _keyword("Compression", flag, False)
    rekey_bytes: int | None
    rekey_seconds: float | None
    ciphers: str | None = _keyword("Ciphers", word, None)
    macs: str | None = _keyword("MACs", word, None)
    kex_algorithms: str | None = _keyword("KexAlgorithms", word, None)
    host_key_algorithms: str | None = _keyword("HostKeyAlgorithms", word, None)
    pubkey_accepted_algorithms: str | None = _keyword("PubkeyAcceptedAlgorithms PubkeyAcceptedKeyTypes", word, None)
    ca_signature_algorithms: str | None = _keyword("CASignatureAlgorithms", word, None)

    # Trust in the host.
    strict_host_key_checking: values.HostKeyChecking | None = _keyword(
        "StrictHostKeyChecking", values.host_key_checking, None
    )
    user_known_hosts_files: tuple[str, ...]
    global_known_hosts_files: tuple[str, ...] = _keyword(
        "GlobalKnownHostsFile",
        values.list_or_none,
        ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"),
        lambda _, paths: tuple(map(expand_home, paths)),
    )
    known_hosts_command: KnownHostsCommand | None
    revoked_host_keys: str | None = _keyword("RevokedHostKeys", word, None, _path)
    host_key_alias: str | None
    hash_known_hosts: bool = _keyword("HashKnownHosts", flag, False)
    check_host_ip: bool = _keyword("CheckHostIP", flag, False)
    required_rsa_size: int = _keyword("RequiredRSASize RSAMinSize", number, 1024)
    no_host_authentication_for_localhost: bool = _keyword("NoHostAuthenticationForLocalhost", flag, False)
    verify_host_key_dns: bool = _keyword("VerifyHostKeyDNS", values.switch("ask"), False)
    """Whether the value is `yes` or `ask`."""

    # The login.
    preferred_authentications: tuple[str, ...]
    """The methods to try, in order, without those that are switched off."""
    identity_files: tuple[str, ...]
    """The key files that are configured, without ssh's default ones. `("none",)` asks for no default ones either."""
    identities_only: bool = _keyword("IdentitiesOnly", flag, False)
    identity_agent: str | None
    """The path of the agent's socket."""
    certificate_files: tuple[str, ...]
    batch_mode: bool = _keyword("BatchMode", flag, False)
    number_of_password_prompts: int = _keyword("NumberOfPasswordPrompts", number, 3)

    # The forwards, in the spelling of -L, -R and -D. An empty listen host is given as `*`. A field with a colon is in
    # brackets, and so is a host with a slash. A remote forward with no target is a SOCKS proxy.
    local_forwards: tuple[str, ...]
    remote_forwards: tuple[str, ...]
    dynamic_forwards: tuple[str, ...]
    clear_all_forwardings: bool
    """If this is true, the three lists of forwards are already empty."""
    permit_remote_open: tuple[str, ...] = _keyword("PermitRemoteOpen", forwards.permissions, ("any",))
    """The entries to give to `permits_remote_open`: `any` or `none` alone, or each as `host:port`."""
    gateway_ports: bool = _keyword("GatewayPorts", flag, False)
    exit_on_forward_failure: bool = _keyword("ExitOnForwardFailure", flag, False)
    forward_agent: bool
    forward_agent_path: str | None

    # The session, where one is opened.
    remote_command: str | None = _keyword("RemoteCommand", values.command, None, _remote_command)
    session_type: values.SessionType
    """The value as configured, whatever `command` was given to `resolve`."""
    fork_after_authentication: bool = _keyword("ForkAfterAuthentication", flag, False)
    stdin_null: bool = _keyword("StdinNull", flag, False)
    request_tty: values.RequestTTY = _keyword("RequestTTY", values.request_tty, "auto")


def build(options: HostOptions) -> HostConfig:
    """Expand what was gathered and fill in the defaults. Raises SettingsError for what is bad or refused."""
    _refuse_unsupported(options)
    first = options.first
    user = options.user()
    if user is None:
        raise SettingsError(
            f"No user name for {options.original_host}, and this account has none to use. Give one: user@host."
        )
    declared: dict[str, Any] = {
        each.name: options.convert_first(each.metadata["keyword"], each.metadata["convert"])
        for each in fields(HostConfig)
        if each.metadata.get("keyword") in options
    }
    forward_agent, forward_agent_path = _forward_agent(options)
    rekey = [option.value for option in options.every(keywords.REKEY_LIMIT)]
    identities = _unique(options.convert_all(keywords.IDENTITY_FILE, _path))
    dynamic = _forwards(options, keywords.DYNAMIC_FORWARD)
    # ssh takes a DynamicForward that ends in a socket's path as a local forward to that socket.
    local = _forwards(options, keywords.LOCAL_FORWARD) + [forward for forward in dynamic if forward.target]
    has_control_path = first(keywords.CONTROL_PATH, "none").lower() != "none"
    return HostConfig(
        hostname=_hostname(options),
        is_provisional=options.is_provisional,
        user=user,
        port=first(keywords.PORT, DEFAULT_PORT),
        origins={
            keyword.name.lower(): origin
            for keyword, origin in options.origins().items()
            if origin not in ("-l", "-p", "-J")
        },
        proxy_jump=options.convert_first(keywords.PROXY_JUMP, _jump_hosts) or (),
        proxy_command=options.convert_first(keywords.PROXY_COMMAND, _proxy_command),
        address_family=first(keywords.ADDRESS_FAMILY, "any"),
        uses_control_master=has_control_path or first(keywords.CONTROL_MASTER, False),
        # ssh takes the size and the time each from the first line that gives one.
        rekey_bytes=next((size for size, _ in rekey), None) or None,
        rekey_seconds=next((seconds for _, seconds in rekey if seconds is not None), None) or None,
        user_known_hosts_files=_user_known_hosts(options),
        known_hosts_command=options.convert_first(keywords.KNOWN_HOSTS_COMMAND, parse_known_hosts_command),
        host_key_alias=options.host_key_alias(),
        preferred_authentications=_login_methods(options),
        identity_files=identities or (("none",) if keywords.IDENTITY_FILE in options else ()),
        identity_agent=_identity_agent(options),
        certificate_files=_unique(options.convert_all(keywords.CERTIFICATE_FILE, _path)),
        local_forwards=_unique(map(str, local)),
        remote_forwards=_unique(map(str, _forwards(options, keywords.REMOTE_FORWARD))),
        dynamic_forwards=_unique(forward.listen for forward in dynamic if not forward.target),
        clear_all_forwardings=first(keywords.CLEAR_ALL_FORWARDINGS, False),
        forward_agent=forward_agent,
        forward_agent_path=forward_agent_path,
        session_type=first(keywords.SESSION_TYPE, "default"),
        **declared,
    )


def _refuse_unsupported(options: HostOptions) -> None:
    """Raise SettingsError for a keyword that would change this connection in a way that tunnelkit cannot."""

    def refusal(keyword: keywords.Keyword[object], fix: str) -> SettingsError:
        return SettingsError(
            f"{options.origins()[keyword]}: {keyword.name} applies to {options.original_host}, "
            f"and tunnelkit cannot go on as ssh would. {fix} for this host."
        )

    if keywords.REFUSE_CONNECTION in options:
        raise refusal(keywords.REFUSE_CONNECTION, "It forbids this connection; remove it")
    # In ssh, ClearAllForwardings also switches the tun device off.
    if options.first(keywords.TUNNEL) and not options.first(keywords.CLEAR_ALL_FORWARDINGS):
        raise refusal(keywords.TUNNEL, "There are no tun devices here; set it to `no`")


def _hostname(options: HostOptions) -> str:
    name, percent, zone = options.host().partition("%")
    # The zone of an IPv6 address is the name of an interface, and there upper and lower case differ.
    return values.lower_ascii(name) + percent + (zone if ":" in name else values.lower_ascii(zone))


def _unique(items: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for item in items if item))


def _login_methods(options: HostOptions) -> tuple[str, ...]:
    methods = keywords.LOGIN_METHODS
    preferred = options.first(keywords.PREFERRED_AUTHENTICATIONS, ",".join(methods)).split(",")
    return _unique(name for name in preferred if name in methods and options.first(methods[name], True))


def _jump_hosts(options: HostOptions, hops: list[str]) -> tuple[str, ...]:
    # In a URL, `%40` is an escape and not a token. Doubling its `%` keeps it for whoever parses the address.
    texts = (re.sub(r"%%|%(?=[0-9A-Fa-f]{2})", "%%", hop) if hop.startswith("ssh://") else hop for hop in hops)
    return tuple(values.hop(options.expand(text, PROXY_TOKENS, variables=False)) for text in texts)


def _proxy_command(options: HostOptions, text: str) -> str | None:
    if text in ("", "-"):
        raise Invalid("needs a command. Give one, or `none`.")
    return None if text.lower() == "none" else options.expand_command(text, PROXY_TOKENS)


def _forwards(options: HostOptions, keyword: keywords.Keyword[forwards.ForwardText]) -> list[forwards.ForwardEnds]:
    if options.first(keywords.CLEAR_ALL_FORWARDINGS):
        return []
    return options.convert_all(
        keyword, lambda _, written: forwards.parse(written, lambda path: options.expand(path, variables=False))
    )


def _socket(options: HostOptions, text: str) -> str | None:
    """Return the path of an agent's socket. `$NAME` stands for that variable, and gives None if it is not set."""
    path = options.expand_path(text)
    if path.startswith("$") and path.isprintable():
        return os.environ.get(path[1:]) or None
    return path or None


def _identity_agent(options: HostOptions) -> str | None:
    text = options.first(keywords.IDENTITY_AGENT, "SSH_AUTH_SOCK")
    if text == "SSH_AUTH_SOCK":
        return os.environ.get("SSH_AUTH_SOCK") or None
    return None if text == "none" else options.convert_first(keywords.IDENTITY_AGENT, _socket)


def _forward_agent(options: HostOptions) -> tuple[bool, str | None]:
    """Return whether to forward an agent, and which. As in ssh, the two may come from different lines."""
    wanted = bool(options.first(keywords.FORWARD_AGENT))
    for value, origin in options.every(keywords.FORWARD_AGENT):
        if isinstance(value, str):
            with at(origin, keywords.FORWARD_AGENT.name):
                path = _socket(options, value)
            # An unset variable switches forwarding off, because it must not expose the default agent instead.
            return wanted and path is not None, path
    return wanted, None


def _user_known_hosts(options: HostOptions) -> tuple[str, ...]:
    keyword = keywords.USER_KNOWN_HOSTS_FILE
    if keyword not in options and home():
        return tuple(map(expand_home, _USER_KNOWN_HOSTS))
    return options.convert_first(keyword, lambda _, paths: tuple(map(options.expand_path, paths))) or ()
