"""Every keyword that ssh knows, and what becomes of it here: read, refused or ignored."""

from collections.abc import Callable
from typing import Any

from tunnelkit.config.patterns import matches
from tunnelkit.ssh.ssh_config import values
from tunnelkit.ssh.ssh_config.syntax import Invalid, Line
from tunnelkit.ssh.ssh_config.values import FLAGS, choice, flag, word


def _time(line: Line) -> float | None:
    return values.seconds(word(line))


def _switch(*also_on: str) -> Callable[[Line], bool]:
    return choice(FLAGS | dict.fromkeys(also_on, True))


HONOURED: dict[str, Callable[[Line], Any]] = {
    "AddressFamily": choice({"any": "any", "inet": "inet", "inet6": "inet6"}),
    "BatchMode": flag,
    "BindAddress": word,
    "CASignatureAlgorithms": word,
    "CertificateFile": word,
    "CheckHostIP": flag,
    "Ciphers": word,
    "ClearAllForwardings": flag,
    "Compression": flag,
    "ConnectTimeout": _time,
    "DynamicForward": word,
    "ForwardAgent": values.flag_or_path,
    "GlobalKnownHostsFile": values.files,
    "HashKnownHosts": flag,
    "Host": lambda line: line.words and values.words(line),
    "HostKeyAlgorithms": word,
    "HostKeyAlias": word,
    "HostName": word,
    "IdentitiesOnly": flag,
    "IdentityAgent": word,
    "IdentityFile": word,
    "IgnoreUnknown": word,
    "Include": values.words,
    "KbdInteractiveAuthentication": flag,
    "KexAlgorithms": word,
    "LocalForward": values.pair,
    "MACs": word,
    "Match": lambda line: line.words,
    "PasswordAuthentication": flag,
    "Port": lambda line: values.port(word(line)),
    "PreferredAuthentications": word,
    "ProxyCommand": values.command,
    "ProxyJump": values.hops,
    "PubkeyAcceptedAlgorithms": word,
    "PubkeyAuthentication": _switch("unbound", "host-bound"),
    "RekeyLimit": values.rekey_limit,
    "RemoteForward": values.pair,
    "RequiredRSASize": values.number,
    "RevokedHostKeys": word,
    "ServerAliveCountMax": values.number,
    "ServerAliveInterval": _time,
    "StrictHostKeyChecking": choice(
        {"ask": "ask", "yes": "yes", "true": "yes", "accept-new": "accept-new", "no": "no", "off": "no", "false": "no"}
    ),
    "Tag": word,
    "User": word,
    "UserKnownHostsFile": values.files,
}

# These bear on trust or routing. Each parses to whether it is switched on, and comes with a way out.
REFUSED: dict[str, tuple[Callable[[Line], bool], str]] = {
    "BindInterface": (lambda line: bool(word(line)), "Use BindAddress instead"),
    "CanonicalizeHostname": (_switch("always"), "Give the full name in HostName, and set it to `no`"),
    "KnownHostsCommand": (
        lambda line: values.command(line).lower() != "none",
        "Put the key in known_hosts or pin it, and set it to `none`",
    ),
    "NoHostAuthenticationForLocalhost": (flag, "Put the key in known_hosts or pin it, and set it to `no`"),
    "PermitRemoteOpen": (lambda line: values.words(line) != ["any"], "Give each RemoteForward a target"),
    "ProxyUseFdpass": (flag, "Use a ProxyCommand that relays its stdin and stdout, and set it to `no`"),
    "RefuseConnection": (lambda line: bool(word(line)), "It forbids this connection; remove it"),
    "Tunnel": (_switch("point-to-point", "ethernet"), "There are no tun devices here; set it to `no`"),
    "VerifyHostKeyDNS": (_switch("ask"), "Put the key in known_hosts or pin it, and set it to `no`"),
}

# With those that only Debian, RHEL or macOS know, and those that ssh has retired but still lets pass.
_IGNORED = """
    AddKeysToAgent AFSTokenPassing AppleMultipath CanonicalDomains CanonicalizeFallbackLocal CanonicalizeMaxDots
    CanonicalizePermittedCNAMEs ChannelTimeout Cipher CompressionLevel ConnectionAttempts ControlMaster ControlPath
    ControlPersist EnableEscapeCommandline EnableSSHKeysign EscapeChar ExitOnForwardFailure FallBackToRsh
    FingerprintHash ForkAfterAuthentication ForwardX11 ForwardX11Timeout ForwardX11Trusted GatewayPorts
    GlobalKnownHostsFile2 HostbasedAcceptedAlgorithms HostbasedAuthentication HostbasedKeyTypes IPQoS
    KbdInteractiveDevices KeepAlive KerberosAuthentication KerberosTGTPassing LocalCommand LogLevel LogVerbose
    NumberOfPasswordPrompts ObscureKeystrokeTiming PermitLocalCommand PKCS11Provider Protocol RemoteCommand RequestTTY
    RhostsAuthentication RhostsRSAAuthentication RSAAuthentication SecurityKeyProvider SendEnv SessionType SetEnv
    SmartcardDevice StdinNull StreamLocalBindMask StreamLocalBindUnlink SyslogFacility TCPKeepAlive TunnelDevice
    UpdateHostKeys UseBlacklistedKeys UseKeychain UsePrivilegedPort UserKnownHostsFile2 UseRoaming UseRsh
    VersionAddendum VisualHostKey WarnWeakCrypto XAuthLocation
"""

_ALIASES = {
    "challengeresponseauthentication": "KbdInteractiveAuthentication",
    "dsaauthentication": "PubkeyAuthentication",
    "identityfile2": "IdentityFile",
    "protocolkeepalives": "ServerAliveInterval",
    "pubkeyacceptedkeytypes": "PubkeyAcceptedAlgorithms",
    "rsaminsize": "RequiredRSASize",
    "setuptimeout": "ServerAliveInterval",
    "skeyauthentication": "KbdInteractiveAuthentication",
    "tisauthentication": "KbdInteractiveAuthentication",
}

_NAMES = {name.lower(): name for name in (*HONOURED, *REFUSED, *_IGNORED.split())} | _ALIASES
_PARSERS = HONOURED | {name: parse for name, (parse, _) in REFUSED.items()}


def interpret(line: Line, ignore_unknown: str) -> tuple[str, Any] | None:
    """The line's keyword as the manual spells it, and its value. None if it is to be ignored."""
    name = _NAMES.get(line.keyword)
    if name is None:
        if line.keyword.startswith("gssapi") or (
            ignore_unknown and matches(line.keyword, ignore_unknown.lower().split(","))
        ):
            return None
        raise Invalid(_unknown(line.keyword))
    try:
        if not line.rest:
            values.words(line)
        return (name, _PARSERS[name](line)) if name in _PARSERS else None
    except Invalid as error:
        raise Invalid(f"{name} {error}") from None


def _unknown(keyword: str) -> str:
    from difflib import get_close_matches

    # Only a word that is nearly a keyword is safe to show: any other may be part of a secret.
    if near := get_close_matches(keyword[:64], _NAMES, n=1, cutoff=0.75):
        return f"unknown keyword {keyword[:64]!r}. Did you mean {_NAMES[near[0]]}? If not, list it in IgnoreUnknown."
    return "unknown keyword. Correct it, or list it in an earlier IgnoreUnknown line."
