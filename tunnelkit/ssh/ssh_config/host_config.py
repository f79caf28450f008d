"""The resolver's result, and the last step towards it: refusals, defaults and expansion."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tunnelkit.errors import SettingsError
from tunnelkit.model.account import expand_home, home
from tunnelkit.ssh.ssh_config import forwards, keywords, known_hosts_command, values
from tunnelkit.ssh.ssh_config.host_options import DEFAULT_PORT, HostOptions
from tunnelkit.ssh.ssh_config.keywords import Keyword
from tunnelkit.ssh.ssh_config.known_hosts_command import KnownHostsCommand
from tunnelkit.ssh.ssh_config.syntax import FileLine, Flag, Invalid, at
from tunnelkit.ssh.ssh_config.tokens import PROXY_TOKENS

# These defaults are ssh's own.
_DEFAULT_RSA_BITS = 1024
_DEFAULT_CONNECTION_ATTEMPTS = 1
_DEFAULT_PASSWORD_PROMPTS = 3
_GLOBAL_KNOWN_HOSTS = ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"]
_USER_KNOWN_HOSTS = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]

# These are the ways to log in that tunnelkit has, in ssh's order, each with the keyword that switches it off.
_METHODS = {
    "publickey": keywords.PUBKEY_AUTHENTICATION,
    "keyboard-interactive": keywords.KBD_INTERACTIVE_AUTHENTICATION,
    "password": keywords.PASSWORD_AUTHENTICATION,
}


@dataclass(frozen=True, kw_only=True)
class HostConfig:
    """One host's settings, with tokens, `~` and variables expanded. None means not configured."""

    hostname: str
    """The name after canonicalisation, in lower case, as ssh looks it up in known_hosts."""
    user: str
    port: int
    identity_files: tuple[str, ...]
    """Only those that are configured. `("none",)` asks for no default files either."""
    identities_only: bool
    identity_agent: str | None
    """The path of the agent's socket."""
    certificate_files: tuple[str, ...]
    proxy_jump: tuple[str, ...]
    """The jump hosts, in the order that they are dialled."""
    proxy_command: str | None
    """The command, ready for a shell."""
    proxy_use_fdpass: bool
    # The three kinds of forward are in the spelling of -L, -R and -D. An empty listen host is given as `*`. A field
    # with a colon is in brackets, and so is a host with a slash. A remote forward with no target is a SOCKS proxy.
    local_forwards: tuple[str, ...]
    remote_forwards: tuple[str, ...]
    dynamic_forwards: tuple[str, ...]
    permit_remote_open: tuple[str, ...]
    """The entries for `permits_remote_open`: `any` or `none` alone, or each as `host:port`."""
    gateway_ports: bool
    exit_on_forward_failure: bool
    clear_all_forwardings: bool
    """If this is true, the three lists of forwards are already empty."""
    forward_agent: bool
    forward_agent_path: str | None
    server_alive_interval: float | None
    server_alive_count_max: int | None
    connect_timeout: float | None
    """It is never 0, which ssh takes as not configured."""
    compression: bool
    address_family: values.AddressFamily
    bind_address: str | None
    bind_interface: str | None
    """The name for `interface_addresses`. In ssh, `bind_address` wins if both are set."""
    connection_attempts: int
    batch_mode: bool
    number_of_password_prompts: int
    rekey_bytes: int | None
    rekey_seconds: float | None
    # The six lists of algorithms are as written, for `select_algorithms`.
    ciphers: str | None
    macs: str | None
    kex_algorithms: str | None
    host_key_algorithms: str | None
    pubkey_accepted_algorithms: str | None
    ca_signature_algorithms: str | None
    preferred_authentications: tuple[str, ...]
    strict_host_key_checking: values.HostKeyChecking | None
    user_known_hosts_files: tuple[str, ...]
    global_known_hosts_files: tuple[str, ...]
    revoked_host_keys: str | None
    host_key_alias: str | None
    hash_known_hosts: bool
    check_host_ip: bool
    required_rsa_size: int
    known_hosts_command: KnownHostsCommand | None
    no_host_authentication_for_localhost: bool
    verify_host_key_dns: bool
    """It is true for `yes` and for `ask`."""
    uses_control_master: bool
    """Whether ssh would share a connection to this host, or look for one to share. tunnelkit does neither."""
    remote_command: str | None
    session_type: values.SessionType
    """It is as configured, whatever `command` was given to `resolve`."""
    fork_after_authentication: bool
    stdin_null: bool
    request_tty: values.RequestTTY
    origins: Mapping[str, str]
    """Where each keyword, in lower case, was set: `path:line` or `-o`. Those set by -l, -p and -J are left out."""


def build(options: HostOptions) -> HostConfig:
    """Expand what was gathered and fill in the defaults. Raises SettingsError for what is bad or refused."""
    _refuse_unsupported(options)
    first = options.first
    user = options.user()
    if user is None:
        raise SettingsError(
            f"No user name for {options.original_host}, and this account has none to use. Give one: user@host."
        )
    jump = options.convert_first(keywords.PROXY_JUMP, lambda hops: [_hop(options, hop) for hop in hops])
    forward_agent, forward_agent_path = _forward_agent(options)
    rekey = [option.value for option in options.every(keywords.REKEY_LIMIT)]
    identities = _unique(options.convert_all(keywords.IDENTITY_FILE, lambda text: _path(options, text)))
    local = _forwards(options, keywords.LOCAL_FORWARD)
    dynamic = _forwards(options, keywords.DYNAMIC_FORWARD)
    # ssh takes a DynamicForward that ends in a socket's path as a local forward to that socket.
    local += [forward for forward in dynamic if forward.target]
    attempts = options.convert_first(keywords.CONNECTION_ATTEMPTS, _at_least_one)
    return HostConfig(
        hostname=_hostname(options),
        user=user,
        port=first(keywords.PORT, DEFAULT_PORT),
        identity_files=identities or (("none",) if keywords.IDENTITY_FILE in options else ()),
        identities_only=first(keywords.IDENTITIES_ONLY, False),
        identity_agent=_identity_agent(options),
        certificate_files=_unique(options.convert_all(keywords.CERTIFICATE_FILE, lambda text: _path(options, text))),
        proxy_jump=tuple(jump or ()),
        proxy_command=options.convert_first(keywords.PROXY_COMMAND, lambda text: _proxy_command(options, text)),
        proxy_use_fdpass=first(keywords.PROXY_USE_FDPASS, False) and not jump,
        local_forwards=_unique(map(str, local)),
        remote_forwards=_unique(map(str, _forwards(options, keywords.REMOTE_FORWARD))),
        dynamic_forwards=_unique(forward.listen for forward in dynamic if not forward.target),
        permit_remote_open=first(keywords.PERMIT_REMOTE_OPEN, ("any",)),
        gateway_ports=first(keywords.GATEWAY_PORTS, False),
        exit_on_forward_failure=first(keywords.EXIT_ON_FORWARD_FAILURE, False),
        clear_all_forwardings=first(keywords.CLEAR_ALL_FORWARDINGS, False),
        forward_agent=forward_agent,
        forward_agent_path=forward_agent_path,
        server_alive_interval=first(keywords.SERVER_ALIVE_INTERVAL),
        server_alive_count_max=first(keywords.SERVER_ALIVE_COUNT_MAX),
        connect_timeout=first(keywords.CONNECT_TIMEOUT) or None,
        compression=first(keywords.COMPRESSION, False),
        address_family=first(keywords.ADDRESS_FAMILY, "any"),
        bind_address=first(keywords.BIND_ADDRESS),
        bind_interface=first(keywords.BIND_INTERFACE),
        connection_attempts=attempts or _DEFAULT_CONNECTION_ATTEMPTS,
        batch_mode=first(keywords.BATCH_MODE, False),
        number_of_password_prompts=first(keywords.NUMBER_OF_PASSWORD_PROMPTS, _DEFAULT_PASSWORD_PROMPTS),
        # ssh takes the size and the time each from the first line that gives one.
        rekey_bytes=next((limit.size for limit in rekey), None) or None,
        rekey_seconds=next((limit.seconds for limit in rekey if limit.seconds is not None), None) or None,
        ciphers=first(keywords.CIPHERS),
        macs=first(keywords.MACS),
        kex_algorithms=first(keywords.KEX_ALGORITHMS),
        host_key_algorithms=first(keywords.HOST_KEY_ALGORITHMS),
        pubkey_accepted_algorithms=first(keywords.PUBKEY_ACCEPTED_ALGORITHMS),
        ca_signature_algorithms=first(keywords.CA_SIGNATURE_ALGORITHMS),
        preferred_authentications=_login_methods(options),
        strict_host_key_checking=first(keywords.STRICT_HOST_KEY_CHECKING),
        user_known_hosts_files=_user_known_hosts(options),
        global_known_hosts_files=tuple(map(expand_home, first(keywords.GLOBAL_KNOWN_HOSTS_FILE, _GLOBAL_KNOWN_HOSTS))),
        revoked_host_keys=options.convert_first(keywords.REVOKED_HOST_KEYS, lambda text: _path(options, text)),
        host_key_alias=options.host_key_alias(),
        hash_known_hosts=first(keywords.HASH_KNOWN_HOSTS, False),
        check_host_ip=first(keywords.CHECK_HOST_IP, False),
        required_rsa_size=first(keywords.REQUIRED_RSA_SIZE, _DEFAULT_RSA_BITS),
        known_hosts_command=options.convert_first(
            keywords.KNOWN_HOSTS_COMMAND, lambda text: known_hosts_command.parse(options, text)
        ),
        no_host_authentication_for_localhost=first(keywords.NO_HOST_AUTHENTICATION_FOR_LOCALHOST, False),
        verify_host_key_dns=first(keywords.VERIFY_HOST_KEY_DNS, False),
        uses_control_master=_uses_control_master(options),
        remote_command=options.convert_first(keywords.REMOTE_COMMAND, lambda text: _remote_command(options, text)),
        session_type=first(keywords.SESSION_TYPE, "default"),
        fork_after_authentication=first(keywords.FORK_AFTER_AUTHENTICATION, False),
        stdin_null=first(keywords.STDIN_NULL, False),
        request_tty=first(keywords.REQUEST_TTY, "auto"),
        origins={
            keyword.name.lower(): str(origin)
            for keyword, origin in options.origins().items()
            if isinstance(origin, FileLine) or origin is Flag.OPTION
        },
    )


def _refuse_unsupported(options: HostOptions) -> None:
    """Refuse what would change this connection and cannot be done."""

    def refusal(keyword: Keyword[object], fix: str) -> SettingsError:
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
    # The zone of an IPv6 address is the name of an interface, in which case counts.
    return values.lower_ascii(name) + percent + (zone if ":" in name else values.lower_ascii(zone))


def _at_least_one(count: int) -> int:
    if count < 1:
        raise Invalid("must be 1 or more.")
    return count


def _uses_control_master(options: HostOptions) -> bool:
    has_path = options.first(keywords.CONTROL_PATH, "none").lower() != "none"
    return has_path or options.first(keywords.CONTROL_MASTER, False)


def _unique(items: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for item in items if item))


def _login_methods(options: HostOptions) -> tuple[str, ...]:
    preferred = options.first(keywords.PREFERRED_AUTHENTICATIONS, ",".join(_METHODS)).split(",")
    return _unique(name for name in preferred if name in _METHODS and options.first(_METHODS[name], True))


def _path(options: HostOptions, text: str) -> str | None:
    return None if text.lower() == "none" else options.expand_path(text)


def _hop(options: HostOptions, text: str) -> str:
    if text.startswith("ssh://"):
        # In a URL, `%40` is an escape and not a token. It is kept for whoever parses the address.
        text = re.sub(r"%%|%(?=[0-9A-Fa-f]{2})", "%%", text)
    return values.hop(options.expand(text, PROXY_TOKENS, variables=False))


def _proxy_command(options: HostOptions, text: str) -> str | None:
    if text in ("", "-"):
        raise Invalid("needs a command. Give one, or `none`.")
    return None if text.lower() == "none" else options.expand_command(text, PROXY_TOKENS)


def _remote_command(options: HostOptions, text: str) -> str | None:
    # The gateway gives this to a shell, so its names are checked as those of a local command are.
    return None if text.lower() in ("", "none") else options.expand_command(text)


def _forwards(options: HostOptions, keyword: Keyword[forwards.ForwardText]) -> list[forwards.ForwardEnds]:
    def expand_path(path: str) -> str:
        return options.expand(path, variables=False)

    if options.first(keywords.CLEAR_ALL_FORWARDINGS):
        return []
    return options.convert_all(keyword, lambda written: forwards.parse(written, expand_path))


def _socket(options: HostOptions, text: str) -> str | None:
    """The path of an agent's socket. `$NAME` stands for that variable, and gives None if it is not set."""
    path = options.expand_path(text)
    if path.startswith("$") and path.isprintable():
        return os.environ.get(path[1:]) or None
    return path or None


def _identity_agent(options: HostOptions) -> str | None:
    if options.first(keywords.IDENTITY_AGENT, "SSH_AUTH_SOCK") == "SSH_AUTH_SOCK":
        return os.environ.get("SSH_AUTH_SOCK") or None
    return options.convert_first(
        keywords.IDENTITY_AGENT, lambda text: None if text == "none" else _socket(options, text)
    )


def _forward_agent(options: HostOptions) -> tuple[bool, str | None]:
    """As in ssh, the first line says whether to forward, and the first that names a socket says which."""
    wanted = bool(options.first(keywords.FORWARD_AGENT))
    for option in options.every(keywords.FORWARD_AGENT):
        if isinstance(option.value, str):
            with at(option.origin, keywords.FORWARD_AGENT.name):
                path = _socket(options, option.value)
            # An unset variable switches forwarding off, because it must not expose the default agent instead.
            return wanted and path is not None, path
    return wanted, None


def _user_known_hosts(options: HostOptions) -> tuple[str, ...]:
    given = options.convert_first(keywords.USER_KNOWN_HOSTS_FILE, lambda files: tuple(map(options.expand_path, files)))
    if given is not None:
        return given
    return tuple(map(expand_home, _USER_KNOWN_HOSTS)) if home() else ()
