"""The resolver's result, and the last step towards it: refusals, defaults and expansion."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from tunnelkit.config.account import expand_home, home
from tunnelkit.errors import SettingsError
from tunnelkit.ssh.ssh_config import values
from tunnelkit.ssh.ssh_config.found import PROXY_TOKENS, Found, expand_variables
from tunnelkit.ssh.ssh_config.keywords import REFUSED
from tunnelkit.ssh.ssh_config.syntax import Invalid, at

_METHODS = {
    "publickey": "PubkeyAuthentication",
    "keyboard-interactive": "KbdInteractiveAuthentication",
    "password": "PasswordAuthentication",
}


@dataclass(frozen=True, kw_only=True)
class HostConfig:
    """One host's settings, with tokens, `~` and variables expanded. None means not configured."""

    hostname: str
    user: str
    port: int
    identity_files: tuple[str, ...]  # only those configured; ("none",) asks for no default files either
    identities_only: bool
    identity_agent: str | None  # the socket's path
    certificate_files: tuple[str, ...]
    proxy_jump: tuple[str, ...]  # first hop first
    proxy_command: str | None  # ready for a shell
    local_forwards: tuple[str, ...]  # these three in the spelling of -L, -R and -D
    remote_forwards: tuple[str, ...]
    dynamic_forwards: tuple[str, ...]
    forward_agent: bool
    forward_agent_path: str | None
    server_alive_interval: float | None
    server_alive_count_max: int | None
    connect_timeout: float | None  # never 0
    compression: bool
    address_family: Literal["any", "inet", "inet6"]
    bind_address: str | None
    batch_mode: bool
    rekey_bytes: int | None
    rekey_seconds: float | None
    ciphers: str | None  # these six as written, for `select_algorithms`
    macs: str | None
    kex_algorithms: str | None
    host_key_algorithms: str | None
    pubkey_accepted_algorithms: str | None
    ca_signature_algorithms: str | None
    preferred_authentications: tuple[str, ...]
    strict_host_key_checking: Literal["ask", "yes", "accept-new", "no"] | None
    user_known_hosts_files: tuple[str, ...]
    global_known_hosts_files: tuple[str, ...]
    revoked_host_keys: str | None
    host_key_alias: str | None
    hash_known_hosts: bool
    check_host_ip: bool
    required_rsa_size: int
    origins: Mapping[str, str]  # lower-case keyword -> "path:line" or "-o"; nothing for -l, -p and -J


def build(found: Found) -> HostConfig:
    first = found.first
    user = found.user()
    if user is None:
        raise SettingsError(
            f"No user name for {found.original_host}, and this account has none to use. Give one: user@host."
        )
    jump = found.convert_first("ProxyJump", lambda hops: [_hop(found, hop) for hop in hops])
    forward_agent, forward_agent_path = _forward_agent(found)
    rekey = [entry.value for entry in found.entries.get("RekeyLimit", ())]
    methods = first("PreferredAuthentications", ",".join(_METHODS)).split(",")
    identities = _unique(found.convert("IdentityFile", lambda text: _path(found, text)))
    config = HostConfig(
        hostname=found.host(),
        user=user,
        port=first("Port", 22),
        identity_files=identities or (("none",) if "IdentityFile" in found.entries else ()),
        identities_only=first("IdentitiesOnly", False),
        identity_agent=_identity_agent(found),
        certificate_files=_unique(found.convert("CertificateFile", lambda text: _path(found, text))),
        proxy_jump=tuple(jump or ()),
        proxy_command=found.convert_first("ProxyCommand", lambda text: _proxy_command(found, text)),
        local_forwards=_forwards(found, "LocalForward", target=True),
        remote_forwards=_forwards(found, "RemoteForward", target=None),
        dynamic_forwards=_forwards(found, "DynamicForward", target=False),
        forward_agent=forward_agent,
        forward_agent_path=forward_agent_path,
        server_alive_interval=first("ServerAliveInterval"),
        server_alive_count_max=first("ServerAliveCountMax"),
        connect_timeout=first("ConnectTimeout") or None,
        compression=first("Compression", False),
        address_family=first("AddressFamily", "any"),
        bind_address=first("BindAddress"),
        batch_mode=first("BatchMode", False),
        rekey_bytes=next((size for size, _ in rekey), None) or None,
        rekey_seconds=next((time for _, time in rekey if time is not None), None) or None,
        ciphers=first("Ciphers"),
        macs=first("MACs"),
        kex_algorithms=first("KexAlgorithms"),
        host_key_algorithms=first("HostKeyAlgorithms"),
        pubkey_accepted_algorithms=first("PubkeyAcceptedAlgorithms"),
        ca_signature_algorithms=first("CASignatureAlgorithms"),
        preferred_authentications=_unique(name for name in methods if name in _METHODS and first(_METHODS[name], True)),
        strict_host_key_checking=first("StrictHostKeyChecking"),
        user_known_hosts_files=_user_known_hosts(found),
        global_known_hosts_files=tuple(
            map(expand_home, first("GlobalKnownHostsFile", ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"]))
        ),
        revoked_host_keys=found.convert_first("RevokedHostKeys", lambda text: _path(found, text)),
        host_key_alias=first("HostKeyAlias", "").lower() or None,
        hash_known_hosts=first("HashKnownHosts", False),
        check_host_ip=first("CheckHostIP", False),
        required_rsa_size=first("RequiredRSASize", 1024),
        origins={
            name.lower(): entries[0].origin
            for name, entries in found.entries.items()
            if entries[0].origin not in ("-l", "-p", "-J")
        },
    )
    _refuse_unsupported(found, config)
    return config


def _refuse_unsupported(found: Found, config: HostConfig) -> None:
    takes_effect = {
        "NoHostAuthenticationForLocalhost": config.hostname in ("localhost", "::1")
        or config.hostname.startswith("127."),
        "PermitRemoteOpen": not all(map(values.has_target, config.remote_forwards)),
        "ProxyUseFdpass": config.proxy_command is not None,
    }
    for name, (_, fix) in REFUSED.items():
        if found.first(name) and takes_effect.get(name, True):
            raise SettingsError(
                f"{found.entries[name][0].origin}: {name} applies to {found.original_host}, "
                f"and tunnelkit cannot go on as ssh would. {fix} for this host."
            )


def _unique(items: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for item in items if item))


def _path(found: Found, text: str) -> str | None:
    return None if text.lower() == "none" else found.expand_path(text)


def _hop(found: Found, text: str) -> str:
    return values.hop(found.expand(text, PROXY_TOKENS, variables=False))


def _proxy_command(found: Found, text: str) -> str | None:
    if text in ("", "-"):
        raise Invalid("needs a command. Give one, or `none`.")
    return None if text.lower() == "none" else found.expand_command(text, PROXY_TOKENS)


def _forwards(found: Found, name: str, *, target: bool | None) -> tuple[str, ...]:
    def convert(text: str) -> str:
        return values.forward(expand_variables(text), lambda path: found.expand(path, variables=False), target=target)

    return () if found.first("ClearAllForwardings") else _unique(found.convert(name, convert))


def _socket(found: Found, text: str) -> str | None:
    path = found.expand_path(text)
    return (os.environ.get(path[1:]) if path.startswith("$") and path.isprintable() else path) or None


def _identity_agent(found: Found) -> str | None:
    if found.first("IdentityAgent", "SSH_AUTH_SOCK") == "SSH_AUTH_SOCK":
        return os.environ.get("SSH_AUTH_SOCK") or None
    return found.convert_first("IdentityAgent", lambda text: None if text == "none" else _socket(found, text))


def _forward_agent(found: Found) -> tuple[bool, str | None]:
    """As in ssh, the first line says whether to forward, and the first that names a socket says which."""
    wanted = bool(found.first("ForwardAgent"))
    for value, origin in found.entries.get("ForwardAgent", ()):
        if isinstance(value, str):
            with at(origin, "ForwardAgent "):
                path = _socket(found, value)
            return wanted and path is not None, path  # an unset variable must not expose the default agent instead
    return wanted, None


def _user_known_hosts(found: Found) -> tuple[str, ...]:
    given = found.convert_first("UserKnownHostsFile", lambda files: tuple(map(found.expand_path, files)))
    if given is not None:
        return given
    return (expand_home("~/.ssh/known_hosts"), expand_home("~/.ssh/known_hosts2")) if home() else ()
