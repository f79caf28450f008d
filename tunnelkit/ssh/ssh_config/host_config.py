"""The resolver's result, `HostConfig`, and the last step towards it: refusals and expansion."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import expand_home, home
from tunnelkit.model.addresses import ForwardSpec
from tunnelkit.ssh.ssh_config import forwards, places, values
from tunnelkit.ssh.ssh_config.host_options import HostOptions
from tunnelkit.ssh.ssh_config.keywords import REPORTED
from tunnelkit.ssh.ssh_config.known_hosts_command import KnownHostsCommand, parse_known_hosts_command
from tunnelkit.ssh.ssh_config.syntax import Invalid, at
from tunnelkit.ssh.ssh_config.tokens import PROXY_TOKENS

_ALGORITHM_KEYWORDS = (
    "CASignatureAlgorithms",
    "Ciphers",
    "HostKeyAlgorithms",
    "KexAlgorithms",
    "MACs",
    "PubkeyAcceptedAlgorithms",
)


@dataclass(frozen=True, kw_only=True)
class HostConfig:
    """One host's ssh_config settings, with tokens, `~` and variables expanded. None means not configured."""

    hostname: str
    """The name after canonicalisation, in lower case, as ssh looks it up in known_hosts."""
    user: str
    port: int
    origins: Mapping[str, str]
    """Where each keyword, in lower case, was set: `path:line` or `-o`. Those set by -l, -p and -J are left out."""
    ignored: tuple[str, ...]
    """The keywords that are set and would bear on a tunnel, but have no effect here."""

    # The way to the host.
    proxy_jump: tuple[str, ...]
    """The jump hosts, in the order that they are dialled."""
    proxy_command: str | None
    """The command, ready for a shell."""
    proxy_use_fdpass: bool
    address_family: Literal["any", "inet", "inet6"]
    bind_address: str | None
    bind_interface: str | None
    """The name to give to `interface_addresses`. In ssh, `bind_address` wins if both are set."""
    connection_attempts: int
    connect_timeout: float | None
    """The time in seconds. It is never 0, which ssh takes as not configured."""
    control_master: bool
    """Whether ssh would offer to share its connection to this host. tunnelkit shares none in that way."""
    control_path: str | None
    control_persist: bool

    # The link.
    server_alive_interval: float | None
    server_alive_count_max: int | None
    compression: bool
    rekey_bytes: int | None
    rekey_seconds: float | None
    algorithms: Mapping[str, str]
    """The lists of algorithms that are configured, as written, by keywords such as `Ciphers`."""

    # Trust in the host.
    strict_host_key_checking: Literal["ask", "yes", "accept-new", "no"] | None
    user_known_hosts_files: tuple[str, ...]
    global_known_hosts_files: tuple[str, ...]
    known_hosts_command: KnownHostsCommand | None
    revoked_host_keys: str | None
    host_key_alias: str | None
    hash_known_hosts: bool
    check_host_ip: bool
    required_rsa_size: int
    no_host_authentication_for_localhost: bool
    verify_host_key_dns: bool
    """Whether the value is `yes` or `ask`."""

    # The login.
    preferred_authentications: tuple[str, ...]
    """The methods to try, in order, without those that are switched off."""
    identity_files: tuple[str, ...]
    """The key files that are configured, without ssh's default ones. `("none",)` asks for no default ones either."""
    identities_only: bool
    identity_agent: str | None
    """The path of the agent's socket."""
    certificate_files: tuple[str, ...]
    pkcs11_provider: str | None
    gssapi_delegate_credentials: bool
    gssapi_server_identity: str | None
    batch_mode: bool
    number_of_password_prompts: int

    # The forwards.
    forwards: tuple[ForwardSpec, ...]
    """The local forwards, then the reverse ones, then the SOCKS proxies. They have no names, their paths are as
    written, and a listen host that is given but empty is `*`."""
    clear_all_forwardings: bool
    """If this is true, `forwards` is already empty."""
    permit_remote_open: tuple[str, ...]
    """The entries to give to `permits_remote_open`: `any` or `none` alone, or each as `host:port`."""
    gateway_ports: bool
    stream_local_bind_mask: int
    stream_local_bind_unlink: bool
    exit_on_forward_failure: bool
    forward_agent: bool
    forward_agent_path: str | None

    # The session, where one is opened.
    remote_command: str | None
    session_type: Literal["default", "none", "subsystem"]
    """The value as configured, whatever `command` was given to `resolve`."""
    fork_after_authentication: bool
    stdin_null: bool
    request_tty: Literal["auto", "no", "yes", "force"]


def build(options: HostOptions) -> HostConfig:
    """Expand the values that were gathered for a host. Raises SettingsError for what is bad or refused."""
    _refuse_unsupported(options)
    if (user := options.user()) is None:
        raise SettingsError(
            f"No user name for {options.original_host}, and this account has none to use. Give one: user@host."
        )
    path = options.expand_path
    forward_agent, forward_agent_path = _forward_agent(options)
    rekey = [limits for limits, _ in options.lines["RekeyLimit"]]
    return HostConfig(
        hostname=_hostname(options),
        user=user,
        port=options["Port"],
        origins={name.lower(): origin for name, origin in options.origins.items() if origin not in ("-l", "-p", "-J")},
        ignored=tuple(name for name in REPORTED if options[name] not in (None, "no", "none")),
        proxy_jump=options.first("ProxyJump", partial(_jump_hosts, options)) or (),
        proxy_command=options.first("ProxyCommand", partial(_proxy_command, options)),
        proxy_use_fdpass=options["ProxyUseFdpass"] and not options["ProxyJump"],
        address_family=options["AddressFamily"],
        bind_address=options["BindAddress"],
        bind_interface=options["BindInterface"],
        connection_attempts=options["ConnectionAttempts"],
        connect_timeout=options["ConnectTimeout"] or None,
        control_master=bool(options["ControlMaster"]),
        control_path=_control_path(options),
        control_persist=options["ControlPersist"],
        server_alive_interval=options["ServerAliveInterval"],
        server_alive_count_max=options["ServerAliveCountMax"],
        compression=options["Compression"],
        # ssh takes the size and the time each from the first line that gives one.
        rekey_bytes=next((size for size, _ in rekey), None) or None,
        rekey_seconds=next((seconds for _, seconds in rekey if seconds is not None), None) or None,
        algorithms={name: options[name] for name in _ALGORITHM_KEYWORDS if options[name]},
        strict_host_key_checking=options["StrictHostKeyChecking"],
        user_known_hosts_files=_user_known_hosts(options),
        global_known_hosts_files=tuple(map(expand_home, options["GlobalKnownHostsFile"])),
        known_hosts_command=options.first("KnownHostsCommand", partial(parse_known_hosts_command, options)),
        revoked_host_keys=options.first("RevokedHostKeys", path),
        host_key_alias=options["HostKeyAlias"],
        hash_known_hosts=options["HashKnownHosts"],
        check_host_ip=options["CheckHostIP"],
        required_rsa_size=options["RequiredRSASize"],
        no_host_authentication_for_localhost=options["NoHostAuthenticationForLocalhost"],
        verify_host_key_dns=options["VerifyHostKeyDNS"],
        preferred_authentications=_login_methods(options),
        identity_files=_paths(options, "IdentityFile") or (("none",) if options.lines["IdentityFile"] else ()),
        identities_only=options["IdentitiesOnly"],
        identity_agent=options.first("IdentityAgent", partial(_identity_agent, options)),
        certificate_files=_paths(options, "CertificateFile"),
        pkcs11_provider=options.first("PKCS11Provider", expand_home),
        gssapi_delegate_credentials=options["GSSAPIDelegateCredentials"],
        gssapi_server_identity=options["GSSAPIServerIdentity"],
        batch_mode=options["BatchMode"],
        number_of_password_prompts=options["NumberOfPasswordPrompts"],
        forwards=() if options["ClearAllForwardings"] else _forwards(options),
        clear_all_forwardings=options["ClearAllForwardings"],
        permit_remote_open=options["PermitRemoteOpen"],
        gateway_ports=options["GatewayPorts"],
        stream_local_bind_mask=options["StreamLocalBindMask"],
        stream_local_bind_unlink=options["StreamLocalBindUnlink"],
        exit_on_forward_failure=options["ExitOnForwardFailure"],
        forward_agent=forward_agent,
        forward_agent_path=forward_agent_path,
        # The gateway gives this command to a shell, so the names in it are checked as those in a local command are.
        remote_command=options.first("RemoteCommand", options.expand_command),
        session_type=options["SessionType"],
        fork_after_authentication=options["ForkAfterAuthentication"],
        stdin_null=options["StdinNull"],
        request_tty=options["RequestTTY"],
    )


def _refuse_unsupported(options: HostOptions) -> None:
    """Raise SettingsError for a value that is wrong only where it applies, such as one that tunnelkit cannot honour."""

    def refuse(keyword: str, problem: str) -> None:
        raise SettingsError(f"{options.origins[keyword]}: {keyword} {problem}")

    cannot = f"applies to {options.original_host}, and tunnelkit cannot go on as ssh would."
    if options["RefuseConnection"]:
        refuse("RefuseConnection", f"{cannot} It forbids this connection; remove it for this host.")
    # In ssh, ClearAllForwardings also switches the tun device off.
    if options["Tunnel"] and not options["ClearAllForwardings"]:
        refuse("Tunnel", f"{cannot} There are no tun devices here; set it to `no` for this host.")
    if not options["ConnectionAttempts"]:
        refuse("ConnectionAttempts", "must be 1 or more.")


def _hostname(options: HostOptions) -> str:
    name, percent, zone = options.host().partition("%")
    # The zone of an IPv6 address is the name of an interface, and there upper and lower case differ.
    return values.lower_ascii(name) + percent + (zone if ":" in name else values.lower_ascii(zone))


def _control_path(options: HostOptions) -> str | None:
    with contextlib.suppress(SettingsError):  # No tunnel needs the path, so one that cannot be expanded stops none.
        return options.first("ControlPath", options.expand_path)
    return None


def _paths(options: HostOptions, keyword: str) -> tuple[str, ...]:
    return tuple(filter(None, options.every(keyword, options.expand_path)))


def _login_methods(options: HostOptions) -> tuple[str, ...]:
    is_on = {
        "gssapi-with-mic": options["GSSAPIAuthentication"],
        "publickey": options["PubkeyAuthentication"],
        "keyboard-interactive": options["KbdInteractiveAuthentication"],
        "password": options["PasswordAuthentication"],
    }
    return tuple(dict.fromkeys(filter(is_on.get, options["PreferredAuthentications"].split(","))))


def _jump_hosts(options: HostOptions, hops: list[str]) -> tuple[str, ...]:
    # In a URL, `%40` is an escape and not a token. Doubling its `%` keeps it for whoever parses the address.
    texts = (re.sub(r"%%|%(?=[0-9A-Fa-f]{2})", "%%", hop) if hop.startswith("ssh://") else hop for hop in hops)
    return tuple(values.hop(options.expand(text, PROXY_TOKENS, variables=False)) for text in texts)


def _proxy_command(options: HostOptions, text: str) -> str:
    if text == "-":
        raise Invalid("needs a command. Give one, or `none`.")
    return options.expand_command(text, PROXY_TOKENS)


def _forwards(options: HostOptions) -> tuple[ForwardSpec, ...]:
    parse = partial(forwards.parse, expand_path=partial(options.expand, variables=False))
    specs = {
        spec: None
        for name in ("LocalForward", "RemoteForward", "DynamicForward")
        for spec in options.every(name, parse)
    }
    # A DynamicForward line can give a local forward. Its place matters, because the order decides the derived names.
    return tuple(sorted(specs, key=lambda spec: spec.kind))


def _socket(options: HostOptions, text: str) -> str | None:
    """Return the path of an agent's socket. `$NAME` stands for that variable, and gives None if it is not set."""
    path = options.expand_path(text)
    return (os.environ.get(path[1:]) if path.startswith("$") and path.isprintable() else path) or None


def _identity_agent(options: HostOptions, text: str) -> str | None:
    if text == "SSH_AUTH_SOCK":
        return _socket(options, "$SSH_AUTH_SOCK") or places.DEFAULT_AGENT
    return None if text == "none" else _socket(options, text)


def _forward_agent(options: HostOptions) -> tuple[bool, str | None]:
    """Return whether to forward an agent, and which. As in ssh, the two may come from different lines."""
    for value, origin in options.lines["ForwardAgent"]:
        if isinstance(value, str):
            with at(origin, "ForwardAgent"):
                path = _socket(options, value)
            # An unset variable switches forwarding off, because it must not expose the default agent instead.
            return bool(options["ForwardAgent"] and path), path
    return options["ForwardAgent"], None


def _user_known_hosts(options: HostOptions) -> tuple[str, ...]:
    if not options.lines["UserKnownHostsFile"] and not home():
        return ()
    return options.first("UserKnownHostsFile", lambda paths: tuple(map(options.expand_path, paths))) or ()
