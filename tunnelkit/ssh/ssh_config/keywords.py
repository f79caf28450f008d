"""The table of every keyword that ssh knows, each with the parser of its value.

A keyword is defined once. Those that steer the reading, or that several results depend on, are defined here. One that
decides a single field of `HostConfig` is defined with that field, in `host_config`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Generic, TypeVar

from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import forwards, values
from tunnelkit.ssh.ssh_config.match import parse_conditions
from tunnelkit.ssh.ssh_config.syntax import Invalid, Line, about
from tunnelkit.ssh.ssh_config.values import flag, word

T_co = TypeVar("T_co", covariant=True)

_MAX_SHOWN = 64
"""How much of an unknown keyword is compared and shown, in characters. It is twice the longest real one."""

_MIN_LIKENESS = 0.75
"""How like a keyword a word must be to count as a misspelling of it. Base64 text stays well below this."""


@dataclass(frozen=True, eq=False)
class Keyword(Generic[T_co]):
    """A keyword as ssh's manual spells it, and the parser that gives its value a type."""

    name: str
    parser: Callable[[Line], T_co]

    def parse(self, line: Line) -> T_co:
        """Return the line's value. Raises Invalid, with a message that starts with the keyword."""
        with about(self.name):
            if not line.rest:
                raise Invalid(values.NEEDS_VALUE)
            return self.parser(line)


KEYWORDS: dict[str, Keyword[object]] = {}
"""Every keyword, by each of its spellings in lower case."""


def define(spellings: str, parser: Callable[[Line], T_co]) -> Keyword[T_co]:
    """Add a keyword to the table. `spellings` has its name, and then any older names and those of vendors."""
    keyword = Keyword(spellings.split()[0], parser)
    KEYWORDS.update(dict.fromkeys(spellings.lower().split(), keyword))
    return keyword


ADDRESS_FAMILY = define("AddressFamily", values.address_family)
CANONICAL_DOMAINS = define("CanonicalDomains", values.domains)
CANONICALIZE_FALLBACK_LOCAL = define("CanonicalizeFallbackLocal", flag)
CANONICALIZE_HOSTNAME = define("CanonicalizeHostname", values.canonicalize)
CANONICALIZE_MAX_DOTS = define("CanonicalizeMaxDots", values.number)
CANONICALIZE_PERMITTED_CNAMES = define("CanonicalizePermittedCNAMEs", values.cname_rules)
CERTIFICATE_FILE = define("CertificateFile", word)
CLEAR_ALL_FORWARDINGS = define("ClearAllForwardings", flag)
CONTROL_MASTER = define("ControlMaster", values.switch("ask", "auto", "autoask"))
CONTROL_PATH = define("ControlPath", word)
DYNAMIC_FORWARD = define("DynamicForward", forwards.dynamic_line)
FORWARD_AGENT = define("ForwardAgent", values.flag_or_path)
HOST = define("Host", values.host_patterns)
HOST_KEY_ALIAS = define("HostKeyAlias", word)
HOST_NAME = define("HostName", word)
IDENTITY_AGENT = define("IdentityAgent", word)
IDENTITY_FILE = define("IdentityFile IdentityFile2", word)
IGNORE_UNKNOWN = define("IgnoreUnknown", word)
INCLUDE = define("Include", values.words)
KNOWN_HOSTS_COMMAND = define("KnownHostsCommand", values.command)
LOCAL_FORWARD = define("LocalForward", forwards.local_line)
MATCH = define("Match", lambda line: parse_conditions(line.words))
PORT = define("Port", lambda line: values.port(word(line)))
PREFERRED_AUTHENTICATIONS = define("PreferredAuthentications", word)
PROXY_COMMAND = define("ProxyCommand", values.command)
PROXY_JUMP = define("ProxyJump", values.hops)
REFUSE_CONNECTION = define("RefuseConnection", word)
REKEY_LIMIT = define("RekeyLimit", values.rekey_limit)
REMOTE_FORWARD = define("RemoteForward", forwards.remote_line)
SESSION_TYPE = define("SessionType", values.session_type)
TAG = define("Tag", word)
TUNNEL = define("Tunnel", values.switch("point-to-point", "ethernet"))
USER = define("User", word)
USER_KNOWN_HOSTS_FILE = define("UserKnownHostsFile", values.list_or_none)

LOGIN_METHODS = {
    "publickey": define("PubkeyAuthentication DSAAuthentication", values.switch("unbound", "host-bound")),
    "keyboard-interactive": define(
        "KbdInteractiveAuthentication ChallengeResponseAuthentication SkeyAuthentication TISAuthentication", flag
    ),
    "password": define("PasswordAuthentication", flag),
}
"""The ways to log in that tunnelkit has, in ssh's order, each with the keyword that can switch it off."""

# These keywords are accepted with any value, which is dropped. The list includes those that only Debian, RHEL or macOS
# know, and those that ssh has retired but still lets pass.
_IGNORED = """
    AddKeysToAgent AFSTokenPassing AppleMultipath ChannelTimeout Cipher CompressionLevel ControlPersist
    EnableEscapeCommandline EnableSSHKeysign EscapeChar FallBackToRsh FingerprintHash ForwardX11 ForwardX11Timeout
    ForwardX11Trusted GlobalKnownHostsFile2 HostbasedAcceptedAlgorithms HostbasedAuthentication HostbasedKeyTypes IPQoS
    KbdInteractiveDevices KeepAlive KerberosAuthentication KerberosTGTPassing LocalCommand LogLevel LogVerbose
    ObscureKeystrokeTiming PermitLocalCommand PKCS11Provider Protocol RhostsAuthentication RhostsRSAAuthentication
    RSAAuthentication SecurityKeyProvider SendEnv SetEnv SmartcardDevice StreamLocalBindMask StreamLocalBindUnlink
    SyslogFacility TCPKeepAlive TunnelDevice UpdateHostKeys UseBlacklistedKeys UseKeychain UsePrivilegedPort
    UserKnownHostsFile2 UseRoaming UseRsh VersionAddendum VisualHostKey WarnWeakCrypto XAuthLocation
"""
for _name in _IGNORED.split():
    define(_name, lambda line: None)


def find(line: Line, ignore_unknown: str) -> Keyword[object] | None:
    """Return the line's keyword, or None for an unknown one that may be skipped. Raises Invalid for any other."""
    if line.keyword in KEYWORDS:
        return KEYWORDS[line.keyword]
    # Each vendor has GSSAPI keywords of its own, so the whole family is skipped.
    if line.keyword.startswith("gssapi") or (
        ignore_unknown and matches(line.keyword, ignore_unknown.lower().split(","))
    ):
        return None
    # Only a word that is nearly a keyword is safe to show, because any other may be part of a secret.
    spelling = line.keyword[:_MAX_SHOWN]
    if near := get_close_matches(spelling, KEYWORDS, n=1, cutoff=_MIN_LIKENESS):
        meant = KEYWORDS[near[0]].name
        raise Invalid(f"unknown keyword {spelling!r}. Did you mean {meant}? If not, list it in IgnoreUnknown.")
    raise Invalid("unknown keyword. Correct it, or list it in an earlier IgnoreUnknown line.")
