"""The algorithms that a hop is offered: current OpenSSH's defaults, with AES-GCM first, as ssh_config adjusts them."""

from collections.abc import Sequence

from asyncssh.encryption import get_encryption_algs
from asyncssh.kex import get_kex_algs
from asyncssh.mac import get_mac_algs
from asyncssh.public_key import get_ca_signature_algs

from tunnelkit.errors import SettingsError
from tunnelkit.model.patterns import matches
from tunnelkit.ssh.chain import Hop

_CERTIFICATE = "-cert-v01@openssh.com"
_CIPHERS = (
    "aes128-gcm@openssh.com",
    "aes256-gcm@openssh.com",
    "chacha20-poly1305@openssh.com",
    "aes128-ctr",
    "aes192-ctr",
    "aes256-ctr",
)
_MACS = (
    "hmac-sha2-256-etm@openssh.com",
    "hmac-sha2-512-etm@openssh.com",
    "umac-128-etm@openssh.com",
    "hmac-sha1-etm@openssh.com",
    "hmac-sha2-256",
    "hmac-sha2-512",
    "hmac-sha1",
)
_KEY_EXCHANGES = (
    "mlkem768x25519-sha256",
    "sntrup761x25519-sha512",
    "sntrup761x25519-sha512@openssh.com",
    "curve25519-sha256",
    "curve25519-sha256@libssh.org",
    "ecdh-sha2-nistp256",
    "ecdh-sha2-nistp384",
    "ecdh-sha2-nistp521",
    "diffie-hellman-group-exchange-sha256",
    "diffie-hellman-group16-sha512",
    "diffie-hellman-group18-sha512",
    "diffie-hellman-group14-sha256",
)
_SIGNATURES = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "sk-ssh-ed25519@openssh.com",
    "sk-ecdsa-sha2-nistp256@openssh.com",
    "rsa-sha2-512",
    "rsa-sha2-256",
)

_CERTIFIED = tuple(name.removesuffix("@openssh.com") + _CERTIFICATE for name in _SIGNATURES)
_KEYS = ((*_CERTIFIED, *_SIGNATURES), (*_CERTIFIED, "ssh-rsa" + _CERTIFICATE, *_SIGNATURES, "ssh-rsa"))

_CHOICES: dict[str, tuple[Sequence[str], Sequence[str]]] = {
    "KexAlgorithms": (_KEY_EXCHANGES, [name.decode() for name in get_kex_algs()]),
    "Ciphers": (_CIPHERS, [name.decode() for name in get_encryption_algs()]),
    "MACs": (_MACS, [name.decode() for name in get_mac_algs()]),
    "HostKeyAlgorithms": _KEYS,
    "PubkeyAcceptedAlgorithms": _KEYS,
    "CASignatureAlgorithms": (_SIGNATURES, [name.decode() for name in get_ca_signature_algs()]),
}
"""For each keyword of ssh_config, the algorithms that are offered by default, and all that are available."""


def transport_options(hop: Hop) -> dict[str, list[str]]:
    """Return the algorithm arguments of `asyncssh.connect`, except the one for host keys. Raises SettingsError."""
    return {
        "encryption_algs": _offered(hop, "Ciphers"),
        "mac_algs": _offered(hop, "MACs"),
        "kex_algs": _offered(hop, "KexAlgorithms"),
        "ca_signature_algs": _offered(hop, "CASignatureAlgorithms"),
        "signature_algs": list(dict.fromkeys(map(_plain, _offered(hop, "PubkeyAcceptedAlgorithms")))),
        "compression_algs": ["zlib@openssh.com", "none"] if hop.config.compression else ["none", "zlib@openssh.com"],
    }


def host_key_algorithms(hop: Hop) -> list[str]:
    """Return the algorithms of the host keys and certificates that the hop may show. Raises SettingsError."""
    return _offered(hop, "HostKeyAlgorithms")


def keyword_that_allows(algorithm: str) -> str | None:
    """Return the ssh_config keyword that can switch an algorithm on, or None if tunnelkit does not have it."""
    return next((keyword for keyword, (_, available) in _CHOICES.items() if algorithm in available), None)


def is_certificate(algorithm: str) -> bool:
    """Return whether an algorithm is for a certificate, as opposed to a plain key."""
    return algorithm.endswith(_CERTIFICATE)


def key_type(algorithm: str) -> str:
    """Return the type of key, as known_hosts names it, that signs with `algorithm`."""
    return "ssh-rsa" if algorithm.startswith("rsa-sha2-") else _plain(algorithm)


def select_algorithms(spec: str | None, default: Sequence[str], available: Sequence[str]) -> list[str]:
    """Apply a list from ssh_config to `default`: `+` appends, `-` removes, `^` puts first, and a plain list replaces.

    Names may have wildcards. Those not in `available` are dropped, so the result may be empty.
    """
    spec = spec or "+"
    listed = spec[1:].split(",")
    wanted = {
        "+": [*default, *listed],
        "^": [*listed, *default],
        "-": [name for name in default if not matches(name, listed)],
    }.get(spec[0], spec.split(","))
    return list(dict.fromkeys(name for pattern in wanted for name in available if matches(name, [pattern])))


def _plain(algorithm: str) -> str:
    """Return the algorithm of the key inside a certificate. Any other algorithm comes back unchanged."""
    return dict(zip(_CERTIFIED, _SIGNATURES, strict=True)).get(algorithm, algorithm.removesuffix(_CERTIFICATE))


def _offered(hop: Hop, keyword: str) -> list[str]:
    default, available = _CHOICES[keyword]
    if chosen := select_algorithms(hop.config.algorithms.get(keyword), default, available):
        return chosen
    raise SettingsError(
        f"{keyword} at {hop.config.origins.get(keyword.lower())} leaves no algorithm that tunnelkit has. "
        f"Add one of: {', '.join(name for name in default if name in available and not is_certificate(name))}."
    )
