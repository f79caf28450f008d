"""Every keyword that ssh knows, with the parser of its value. `host_config` decides what each value leads to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tunnelkit.model.patterns import matches
from tunnelkit.ssh.ssh_config import forwards, values
from tunnelkit.ssh.ssh_config.match import parse_conditions
from tunnelkit.ssh.ssh_config.syntax import Invalid, Line, about
from tunnelkit.ssh.ssh_config.values import flag, word

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_MAX_SHOWN = 64
"""How much of an unknown keyword is compared and shown, in characters. It is twice the longest real one."""

_MIN_LIKENESS = 0.75
"""How like a keyword a word must be to count as a misspelling of it. Base64 text stays well below this."""


@dataclass(frozen=True, eq=False)
class Keyword(Generic[T_co]):
    """A keyword as the manual spells it, and the parser that gives its value a type."""

    name: str
    parser: Callable[[Line], T_co]

    def parse(self, line: Line) -> T_co:
        """The line's value. Raises Invalid, with a message that starts with the keyword."""
        with about(self.name):
            if not line.rest:
                raise Invalid(values.NEEDS_VALUE)
            return self.parser(line)


KEYWORDS: dict[str, Keyword[object]] = {}
"""Every keyword, by each of its spellings in lower case."""


def _define(name: str, parser: Callable[[Line], T]) -> Keyword[T]:
    keyword = Keyword(name, parser)
    KEYWORDS[name.lower()] = keyword
    return keyword


ADDRESS_FAMILY = _define("AddressFamily", values.address_family)
BATCH_MODE = _define("BatchMode", flag)
BIND_ADDRESS = _define("BindAddress", word)
BIND_INTERFACE = _define("BindInterface", word)
CANONICAL_DOMAINS = _define("CanonicalDomains", values.domains)
CANONICALIZE_FALLBACK_LOCAL = _define("CanonicalizeFallbackLocal", flag)
CANONICALIZE_HOSTNAME = _define("CanonicalizeHostname", values.canonicalize)
CANONICALIZE_MAX_DOTS = _define("CanonicalizeMaxDots", values.number)
CANONICALIZE_PERMITTED_CNAMES = _define("CanonicalizePermittedCNAMEs", values.cname_rules)
CA_SIGNATURE_ALGORITHMS = _define("CASignatureAlgorithms", word)
CERTIFICATE_FILE = _define("CertificateFile", word)
CHECK_HOST_IP = _define("CheckHostIP", flag)
CIPHERS = _define("Ciphers", word)
CLEAR_ALL_FORWARDINGS = _define("ClearAllForwardings", flag)
COMPRESSION = _define("Compression", flag)
CONNECTION_ATTEMPTS = _define("ConnectionAttempts", values.number)
CONNECT_TIMEOUT = _define("ConnectTimeout", values.time)
CONTROL_MASTER = _define("ControlMaster", values.switch("ask", "auto", "autoask"))
CONTROL_PATH = _define("ControlPath", word)
DYNAMIC_FORWARD = _define("DynamicForward", forwards.dynamic_line)
EXIT_ON_FORWARD_FAILURE = _define("ExitOnForwardFailure", flag)
FORK_AFTER_AUTHENTICATION = _define("ForkAfterAuthentication", flag)
FORWARD_AGENT = _define("ForwardAgent", values.flag_or_path)
GATEWAY_PORTS = _define("GatewayPorts", flag)
GLOBAL_KNOWN_HOSTS_FILE = _define("GlobalKnownHostsFile", values.list_or_none)
HASH_KNOWN_HOSTS = _define("HashKnownHosts", flag)
HOST = _define("Host", values.host_patterns)
HOST_KEY_ALGORITHMS = _define("HostKeyAlgorithms", word)
HOST_KEY_ALIAS = _define("HostKeyAlias", word)
HOST_NAME = _define("HostName", word)
IDENTITIES_ONLY = _define("IdentitiesOnly", flag)
IDENTITY_AGENT = _define("IdentityAgent", word)
IDENTITY_FILE = _define("IdentityFile", word)
IGNORE_UNKNOWN = _define("IgnoreUnknown", word)
INCLUDE = _define("Include", values.words)
KBD_INTERACTIVE_AUTHENTICATION = _define("KbdInteractiveAuthentication", flag)
KEX_ALGORITHMS = _define("KexAlgorithms", word)
KNOWN_HOSTS_COMMAND = _define("KnownHostsCommand", values.command)
LOCAL_FORWARD = _define("LocalForward", forwards.local_line)
MACS = _define("MACs", word)
MATCH = _define("Match", lambda line: parse_conditions(line.words))
NO_HOST_AUTHENTICATION_FOR_LOCALHOST = _define("NoHostAuthenticationForLocalhost", flag)
NUMBER_OF_PASSWORD_PROMPTS = _define("NumberOfPasswordPrompts", values.number)
PASSWORD_AUTHENTICATION = _define("PasswordAuthentication", flag)
PERMIT_REMOTE_OPEN = _define("PermitRemoteOpen", forwards.permissions)
PORT = _define("Port", lambda line: values.port(word(line)))
PREFERRED_AUTHENTICATIONS = _define("PreferredAuthentications", word)
PROXY_COMMAND = _define("ProxyCommand", values.command)
PROXY_JUMP = _define("ProxyJump", values.hops)
PROXY_USE_FDPASS = _define("ProxyUseFdpass", flag)
PUBKEY_ACCEPTED_ALGORITHMS = _define("PubkeyAcceptedAlgorithms", word)
PUBKEY_AUTHENTICATION = _define("PubkeyAuthentication", values.switch("unbound", "host-bound"))
REFUSE_CONNECTION = _define("RefuseConnection", word)
REKEY_LIMIT = _define("RekeyLimit", values.rekey_limit)
REMOTE_COMMAND = _define("RemoteCommand", values.command)
REMOTE_FORWARD = _define("RemoteForward", forwards.remote_line)
REQUEST_TTY = _define("RequestTTY", values.request_tty)
REQUIRED_RSA_SIZE = _define("RequiredRSASize", values.number)
REVOKED_HOST_KEYS = _define("RevokedHostKeys", word)
SERVER_ALIVE_COUNT_MAX = _define("ServerAliveCountMax", values.number)
SERVER_ALIVE_INTERVAL = _define("ServerAliveInterval", values.time)
SESSION_TYPE = _define("SessionType", values.session_type)
STDIN_NULL = _define("StdinNull", flag)
STRICT_HOST_KEY_CHECKING = _define("StrictHostKeyChecking", values.host_key_checking)
TAG = _define("Tag", word)
TUNNEL = _define("Tunnel", values.switch("point-to-point", "ethernet"))
USER = _define("User", word)
USER_KNOWN_HOSTS_FILE = _define("UserKnownHostsFile", values.list_or_none)
VERIFY_HOST_KEY_DNS = _define("VerifyHostKeyDNS", values.switch("ask"))

# These are accepted with any value, which is dropped. The list includes those that only Debian, RHEL or macOS know,
# and those that ssh has retired but still lets pass.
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
    _define(_name, lambda line: None)

# These are older spellings, and those of vendors.
KEYWORDS |= {
    "challengeresponseauthentication": KBD_INTERACTIVE_AUTHENTICATION,
    "dsaauthentication": PUBKEY_AUTHENTICATION,
    "identityfile2": IDENTITY_FILE,
    "protocolkeepalives": SERVER_ALIVE_INTERVAL,
    "pubkeyacceptedkeytypes": PUBKEY_ACCEPTED_ALGORITHMS,
    "rsaminsize": REQUIRED_RSA_SIZE,
    "setuptimeout": SERVER_ALIVE_INTERVAL,
    "skeyauthentication": KBD_INTERACTIVE_AUTHENTICATION,
    "tisauthentication": KBD_INTERACTIVE_AUTHENTICATION,
}


def find(line: Line, ignore_unknown: str) -> Keyword[object] | None:
    """The line's keyword, or None for an unknown one that may be skipped. Raises Invalid for any other."""
    if line.keyword in KEYWORDS:
        return KEYWORDS[line.keyword]
    # Each vendor has GSSAPI keywords of its own, so the whole family is skipped.
    if line.keyword.startswith("gssapi"):
        return None
    if ignore_unknown and matches(line.keyword, ignore_unknown.lower().split(",")):
        return None
    raise Invalid(_describe_unknown(line.keyword[:_MAX_SHOWN]))


def _describe_unknown(spelling: str) -> str:
    from difflib import get_close_matches

    # Only a word that is nearly a keyword is safe to show: any other may be part of a secret.
    if near := get_close_matches(spelling, KEYWORDS, n=1, cutoff=_MIN_LIKENESS):
        meant = KEYWORDS[near[0]].name
        return f"unknown keyword {spelling!r}. Did you mean {meant}? If not, list it in IgnoreUnknown."
    return "unknown keyword. Correct it, or list it in an earlier IgnoreUnknown line."
