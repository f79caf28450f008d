"""Which algorithms a hop is offered: current OpenSSH's defaults, AES-GCM first, adjusted by ssh_config."""

from collections.abc import Sequence

from asyncssh.encryption import get_encryption_algs
from asyncssh.kex import get_kex_algs
from asyncssh.mac import get_mac_algs
from asyncssh.public_key import get_ca_signature_algs

from tunnelkit.errors import SettingsError
from tunnelkit.ssh.chain import Hop
from tunnelkit.ssh.ssh_config import select_algorithms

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


def transport_options(hop: Hop) -> dict[str, list[str]]:
    """The algorithm arguments of `asyncssh.connect`, except that for host keys."""
    config = hop.config
    signatures = _with_certificates(hop, "PubkeyAcceptedAlgorithms", config.pubkey_accepted_algorithms)
    return {
        "encryption_algs": _select(hop, "Ciphers", config.ciphers, _CIPHERS, _names(get_encryption_algs())),
        "mac_algs": _select(hop, "MACs", config.macs, _MACS, _names(get_mac_algs())),
        "kex_algs": _select(hop, "KexAlgorithms", config.kex_algorithms, _KEY_EXCHANGES, _names(get_kex_algs())),
        "ca_signature_algs": _select(
            hop, "CASignatureAlgorithms", config.ca_signature_algorithms, _SIGNATURES, _names(get_ca_signature_algs())
        ),
        "signature_algs": list(dict.fromkeys(map(_plain, signatures))),
        "compression_algs": ["zlib@openssh.com", "none"] if config.compression else ["none", "zlib@openssh.com"],
    }


def host_key_algorithms(hop: Hop) -> list[str]:
    return _with_certificates(hop, "HostKeyAlgorithms", hop.config.host_key_algorithms)


def keyword_that_allows(algorithm: str) -> str | None:
    """The ssh_config keyword under which an algorithm can be switched on, or None if tunnelkit does not have it."""
    available = {
        "KexAlgorithms": _names(get_kex_algs()),
        "Ciphers": _names(get_encryption_algs()),
        "MACs": _names(get_mac_algs()),
        "HostKeyAlgorithms": [*_SIGNATURES, "ssh-rsa"],
    }
    return next((keyword for keyword, names in available.items() if algorithm in names), None)


def is_certificate(algorithm: str) -> bool:
    return algorithm.endswith(_CERTIFICATE)


def key_type(algorithm: str) -> str:
    """The type of key, as known_hosts names it, that signs with `algorithm`."""
    return "ssh-rsa" if algorithm.startswith("rsa-sha2-") else _plain(algorithm)


def _plain(algorithm: str) -> str:
    if not is_certificate(algorithm):
        return algorithm
    return algorithm.removesuffix(_CERTIFICATE) + ("@openssh.com" if algorithm.startswith("sk-") else "")


def _with_certificates(hop: Hop, keyword: str, spec: str | None) -> list[str]:
    def both(plain: Sequence[str]) -> list[str]:
        return [name.removesuffix("@openssh.com") + _CERTIFICATE for name in plain] + list(plain)

    return _select(hop, keyword, spec, both(_SIGNATURES), both((*_SIGNATURES, "ssh-rsa")))


def _names(algorithms: Sequence[bytes]) -> list[str]:
    return [algorithm.decode() for algorithm in algorithms]


def _select(hop: Hop, keyword: str, spec: str | None, default: Sequence[str], available: Sequence[str]) -> list[str]:
    chosen = select_algorithms(spec, [name for name in default if name in available], available)
    if not chosen:
        raise SettingsError(
            f"{keyword} at {hop.config.origins.get(keyword.lower())} leaves no algorithm that tunnelkit has. "
            f"Add one of: {', '.join(name for name in default if name in available and not is_certificate(name))}."
        )
    return chosen
