"""The table of every keyword that ssh knows, with the parser of its value and ssh's default.

The rest of the resolver refers to a keyword by its name in this table, which is how ssh's manual spells it.
"""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple

from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import forwards, match, values
from tunnelkit.ssh.ssh_config.places import SYSTEM_FOLDER
from tunnelkit.ssh.ssh_config.syntax import Invalid, Line, about
from tunnelkit.ssh.ssh_config.values import choice, command, flag, list_or_none, number, switch, time, word

_MAX_SHOWN = 64
"""How much of an unknown keyword is compared and shown, in characters. It is twice the longest real one."""

_MIN_LIKENESS = 0.75
"""How like a keyword a word must be to count as a misspelling of it. Base64 text stays well below this."""


class Keyword(NamedTuple):
    """How a keyword's value is read, what it is if no line gives one, and any older names or vendors' names for it."""

    parser: Callable[[Line], object]
    default: object = None
    aliases: str = ""


# These keywords are accepted with any value, which is dropped. The list includes those that only Debian, RHEL or macOS
# know, and those that ssh has retired but still lets pass.
_IGNORED = """
    AddKeysToAgent AFSTokenPassing AppleMultipath Cipher CompressionLevel EnableEscapeCommandline EnableSSHKeysign
    EscapeChar FallBackToRsh FingerprintHash ForwardX11 ForwardX11Timeout ForwardX11Trusted GlobalKnownHostsFile2
    HostbasedAcceptedAlgorithms HostbasedKeyTypes KbdInteractiveDevices KeepAlive KerberosAuthentication
    KerberosTGTPassing LogLevel LogVerbose ObscureKeystrokeTiming PermitLocalCommand Protocol RhostsAuthentication
    RhostsRSAAuthentication RSAAuthentication SecurityKeyProvider SendEnv SetEnv SyslogFacility TCPKeepAlive
    TunnelDevice UpdateHostKeys UseBlacklistedKeys UseKeychain UsePrivilegedPort UserKnownHostsFile2 UseRoaming UseRsh
    VersionAddendum VisualHostKey WarnWeakCrypto XAuthLocation
"""

REPORTED = ("ChannelTimeout", "HostbasedAuthentication", "IPQoS", "LocalCommand")
"""The keywords that would bear on a tunnel, and that are ignored with a line in the log."""

KEYWORDS = dict.fromkeys(_IGNORED.split(), Keyword(lambda line: None)) | {
    **dict.fromkeys(REPORTED, Keyword(lambda line: line.rest)),
    # The structure of the files.
    "Host": Keyword(lambda line: line.words and values.words(line)),  # With only a comment, it matches no host.
    "IgnoreUnknown": Keyword(word, ""),
    "Include": Keyword(values.words),
    "Match": Keyword(match.conditions),
    "RefuseConnection": Keyword(word),
    "Tag": Keyword(word),
    # The host's name.
    "CanonicalDomains": Keyword(values.domains, ()),
    "CanonicalizeFallbackLocal": Keyword(flag, True),
    "CanonicalizeHostname": Keyword(choice("yes", "no", "always"), "no"),
    "CanonicalizeMaxDots": Keyword(number, 1),
    "CanonicalizePermittedCNAMEs": Keyword(values.cname_rules, ()),
    "HostName": Keyword(word, "%h"),
    # The way to the host.
    "AddressFamily": Keyword(choice("any", "inet", "inet6"), "any"),
    "BindAddress": Keyword(word),
    "BindInterface": Keyword(word),
    "ConnectionAttempts": Keyword(number, 1),
    "ConnectTimeout": Keyword(time),
    "ControlMaster": Keyword(switch("ask", "auto", "autoask"), False),
    "ControlPath": Keyword(values.path_or_none),
    "ControlPersist": Keyword(lambda line: line.rest.lower() not in ("no", "false"), False),
    "Port": Keyword(lambda line: values.port(word(line)), 22),
    "ProxyCommand": Keyword(command),
    "ProxyJump": Keyword(values.hops, ()),
    "ProxyUseFdpass": Keyword(flag, False),
    # The link.
    "CASignatureAlgorithms": Keyword(word),
    "Ciphers": Keyword(word),
    "Compression": Keyword(flag, False),
    "HostKeyAlgorithms": Keyword(word),
    "KexAlgorithms": Keyword(word),
    "MACs": Keyword(word),
    "PubkeyAcceptedAlgorithms": Keyword(word, aliases="PubkeyAcceptedKeyTypes"),
    "RekeyLimit": Keyword(values.rekey_limit),
    "ServerAliveCountMax": Keyword(number),
    "ServerAliveInterval": Keyword(time, aliases="ProtocolKeepAlives SetupTimeout"),
    # Trust in the host.
    "CheckHostIP": Keyword(flag, False),
    "GlobalKnownHostsFile": Keyword(list_or_none, tuple(f"{SYSTEM_FOLDER}/ssh_known_hosts{n}" for n in ("", 2))),
    "HashKnownHosts": Keyword(flag, False),
    "HostKeyAlias": Keyword(lambda line: values.lower_ascii(word(line))),
    "KnownHostsCommand": Keyword(command),
    "NoHostAuthenticationForLocalhost": Keyword(flag, False),
    "RequiredRSASize": Keyword(number, 1024, aliases="RSAMinSize"),
    "RevokedHostKeys": Keyword(values.path_or_none),
    "StrictHostKeyChecking": Keyword(choice("ask", "yes", "accept-new", "no", off="no")),
    "UserKnownHostsFile": Keyword(list_or_none, ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")),
    "VerifyHostKeyDNS": Keyword(switch("ask"), False),
    # The login.
    "BatchMode": Keyword(flag, False),
    "CertificateFile": Keyword(values.path_or_none),
    "GSSAPIAuthentication": Keyword(flag, False),
    "GSSAPIDelegateCredentials": Keyword(flag, False),
    "GSSAPIServerIdentity": Keyword(word),
    "IdentitiesOnly": Keyword(flag, False),
    "IdentityAgent": Keyword(word, "SSH_AUTH_SOCK"),
    "IdentityFile": Keyword(values.path_or_none, aliases="IdentityFile2"),
    "KbdInteractiveAuthentication": Keyword(
        flag, True, aliases="ChallengeResponseAuthentication SkeyAuthentication TISAuthentication"
    ),
    "NumberOfPasswordPrompts": Keyword(number, 3),
    "PasswordAuthentication": Keyword(flag, True),
    "PKCS11Provider": Keyword(values.path_or_none, aliases="SmartcardDevice"),
    "PreferredAuthentications": Keyword(word, "gssapi-with-mic,publickey,keyboard-interactive,password"),
    "PubkeyAuthentication": Keyword(switch("unbound", "host-bound"), True, aliases="DSAAuthentication"),
    "User": Keyword(word),
    # The forwards.
    "ClearAllForwardings": Keyword(flag, False),
    "DynamicForward": Keyword(forwards.dynamic_line),
    "ExitOnForwardFailure": Keyword(flag, False),
    "ForwardAgent": Keyword(values.flag_or_path, False),
    "GatewayPorts": Keyword(flag, False),
    "LocalForward": Keyword(forwards.local_line),
    "PermitRemoteOpen": Keyword(forwards.permissions, ("any",)),
    "RemoteForward": Keyword(forwards.remote_line),
    "StreamLocalBindMask": Keyword(values.file_mask, 0o177),
    "StreamLocalBindUnlink": Keyword(flag, False),
    "Tunnel": Keyword(switch("point-to-point", "ethernet"), False),
    # The session, where one is opened.
    "ForkAfterAuthentication": Keyword(flag, False),
    "RemoteCommand": Keyword(command),
    "RequestTTY": Keyword(choice("auto", "no", "yes", "force"), "auto"),
    "SessionType": Keyword(choice("default", "none", "subsystem"), "default"),
    "StdinNull": Keyword(flag, False),
}
"""Every keyword, by its name as ssh's manual spells it."""

_NAMES = {spelling.lower(): name for name, keyword in KEYWORDS.items() for spelling in (name, *keyword.aliases.split())}
"""The name of the keyword that each spelling stands for. The spellings are in lower case."""


def parse(line: Line, ignore_unknown: str) -> tuple[str, Any]:
    """Return the name of a line's keyword, and its value. The value is None if the line is to have no effect.

    Raises Invalid for a bad value, and for an unknown keyword that no pattern in `ignore_unknown` matches.
    """
    if name := _NAMES.get(line.keyword):
        with about(name):
            if not line.rest:
                raise Invalid(values.NEEDS_VALUE)
            return name, KEYWORDS[name].parser(line)
    # Each vendor has GSSAPI keywords of its own, so the rest of that family is skipped.
    is_listed = ignore_unknown and matches(line.keyword, ignore_unknown.lower().split(","))
    if is_listed or line.keyword.startswith("gssapi"):
        return line.keyword, None
    # Only a word that is nearly a keyword is safe to show, because any other may be part of a secret.
    typed = line.keyword[:_MAX_SHOWN]
    if near := get_close_matches(typed, _NAMES, n=1, cutoff=_MIN_LIKENESS):
        raise Invalid(f"unknown keyword {typed!r}. Did you mean {_NAMES[near[0]]}? If not, list it in IgnoreUnknown.")
    raise Invalid("unknown keyword. Correct it, or list it in an earlier IgnoreUnknown line.")
