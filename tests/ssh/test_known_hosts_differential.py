"""tunnelkit and the newest ssh are given the same known_hosts file and the same server, and must agree."""

import base64
import hmac
import subprocess

import pytest

import tunnelkit
from tests.lab.keys import certify, keygen
from tests.lab.programs import need_newest_openssh
from tests.lab.sshd import Sshd, make_key, public
from tunnelkit import ChangedHostKeyError, RevokedHostKeyError, UnknownHostKeyError

OK, UNKNOWN, CHANGED, REVOKED = None, UnknownHostKeyError, ChangedHostKeyError, RevokedHostKeyError

# {at} is [127.0.0.1]:PORT. The server holds {ed} and {rsa}; {other} and {ecdsa} are not its keys.
PLAIN = {
    "empty": ("", UNKNOWN),
    "known": ("{at} {ed}\n", OK),
    "known by RSA only": ("{at} {rsa}\n", OK),
    "changed": ("{at} {other}\n", CHANGED),
    "known only by a type it no longer has": ("{at} {ecdsa}\n", CHANGED),
    "stale type before a good line": ("{at} {ecdsa}\n{at} {ed}\n", OK),
    "stale key before a good line": ("{at} {other}\n{at} {ed}\n", OK),
    "stale ed25519 beside a good RSA": ("{at} {rsa}\n{at} {other}\n", CHANGED),
    "bare name serves any port": ("127.0.0.1 {ed}\n", OK),
    "bare name with another key": ("127.0.0.1 {other}\n", UNKNOWN),
    "port entry beats the bare name": ("127.0.0.1 {ed}\n{at} {other}\n", CHANGED),
    "another port": ("[127.0.0.1]:1 {ed}\n", UNKNOWN),
    "hashed": ("{hashed} {ed}\n", OK),
    "hashed and changed": ("{hashed} {other}\n", CHANGED),
    "list of names": ("a,{at},b {ed}\n", OK),
    "wildcards": ("[127.0.?.*]:* {ed}\n", OK),
    "negation": ("*,!{at},!127.0.0.1 {ed}\n", UNKNOWN),
    "negation alone": ("!a {ed}\n", UNKNOWN),
    "trailing comma": ("a, {ed}\n", UNKNOWN),
    "commented out": ("# {at} {ed}\n", UNKNOWN),
    "revoked": ("{at} {ed}\n@revoked * {ed}\n", REVOKED),
    "revoked for the port, known by the bare name": ("@revoked {at} {ed}\n127.0.0.1 {ed}\n", REVOKED),
    "revoked and nothing else": ("@revoked {at} {ed}\n", REVOKED),
    "another key revoked": ("@revoked * {other}\n{at} {ed}\n", OK),
    "revoked for another host": ("@revoked a {ed}\n{at} {ed}\n", OK),
    "its key listed as an authority": ("@cert-authority * {ed}\n", UNKNOWN),
    "unrelated authority": ("@cert-authority * {ca}\n127.0.0.1 {ed}\n", OK),
    "CRLF, tabs, indent, no last newline": ("# x\r\n\r\n \t{at}\t{ed}\r\n{at} {other}", OK),
    "comment that is not ASCII": ("{at} {ed} café\n", OK),
    "bad lines": ("\ufeff# x\nword\n@bad * {ed}\n|1|x|y {ed}\n\udce9 a b\n{at} ssh-rsa AAAA\n{at} {ed}\n", OK),
    "bad marker": ("@trusted {at} {ed}\n", UNKNOWN),
    "wrong type name": ("{at} ssh-rsa {ed_base64}\n", UNKNOWN),
    "certificate in place of the key": ("{at} {certificate}\n", UNKNOWN),
    "upper case": ("MY.host {ed}\n", OK, "HostKeyAlias=my.HOST"),
    "alias has no port": ("[al]:{port} {ed}\n", UNKNOWN, "HostKeyAlias=al"),
    "alias changed though the address matches": ("al {other}\n{at} {ed}\n", CHANGED, "HostKeyAlias=al"),
    "global file": ("{at} {ed}\n", OK, "UserKnownHostsFile=none", "GlobalKnownHostsFile={file}"),
    "no user file still checks": ("{at} {other}\n", CHANGED, "UserKnownHostsFile=none", "GlobalKnownHostsFile={file}"),
    "one file of two missing": ("{at} {ed}\n", OK, "UserKnownHostsFile={file}.missing {file}"),
    "RevokedHostKeys": ("{at} {ed}\n", REVOKED, "RevokedHostKeys={folder}/host_key.pub"),
    "RevokedHostKeys of others": ("{at} {ed}\n", OK, "RevokedHostKeys={folder}/other.pub"),
    "RevokedHostKeys as a KRL": ("{at} {ed}\n", REVOKED, "RevokedHostKeys={folder}/host_key.krl"),
    "KRL of others": ("{at} {ed}\n", OK, "RevokedHostKeys={folder}/ca.krl"),
    "RevokedHostKeys missing": ("{at} {ed}\n", tunnelkit.HostKeyError, "RevokedHostKeys={file}.missing"),
    "RSA too small": ("{at} {rsa}\n", tunnelkit.HostKeyError, "RequiredRSASize=4096"),
    "accept-new takes a new key": ("", OK, "StrictHostKeyChecking=accept-new"),
    "accept-new, changed": ("{at} {other}\n", CHANGED, "StrictHostKeyChecking=accept-new"),
    "accept-new, revoked": ("@revoked {at} {ed}\n", REVOKED, "StrictHostKeyChecking=accept-new"),
}
CA = "@cert-authority * {ca}\n"
CERTIFIED = {
    "authority": (CA, OK),
    "authority for the bare name": ("@cert-authority 127.0.0.1 {ca}\n", OK),
    "authority for other hosts": ("@cert-authority *.example {ca}\n", UNKNOWN),
    "authority without its marker": ("* {ca}\n", CHANGED),
    "another authority": ("@cert-authority * {other}\n", UNKNOWN),
    "another authority, and the plain key": ("@cert-authority * {other}\n{at} {ed}\n", OK),
    "plain key": ("{at} {ed}\n", OK),
    "authority, and a stale plain key": (CA + "{at} {other}\n", OK),
    "authority revoked": (CA + "@revoked * {ca}\n", REVOKED),
    "key revoked": (CA + "@revoked * {ed}\n", REVOKED),
    "authority in a KRL": (CA, REVOKED, "RevokedHostKeys={folder}/ca.krl"),
    "authority in RevokedHostKeys": (CA, REVOKED, "RevokedHostKeys={folder}/ca.pub"),
    "not a principal": (CA, UNKNOWN, "HostKeyAlias=al"),
    "wildcard principal": (CA, OK, "HostKeyAlias=a.lab.test"),
    "signature algorithm not allowed": (CA, UNKNOWN, "CASignatureAlgorithms=rsa-sha2-512"),
    "only certificates allowed": (
        "@cert-authority * {other}\n",
        tunnelkit.HostKeyError,
        "HostKeyAlgorithms=ssh-ed25519-cert-v01@openssh.com",
    ),
}
BAD_CERTIFICATES = {
    "expired": ("-n", "127.0.0.1", "-V", "-2d:-1d"),
    "not yet valid": ("-n", "127.0.0.1", "-V", "+1d:+2d"),
    "no principal": (),
    "critical option": ("-n", "127.0.0.1", "-O", "critical:unknown=x"),
}
DELIBERATE = {
    "BOM before the first entry": ("\ufeff{at} {ed}\n", OK),
    "StrictHostKeyChecking no, changed": ("{at} {other}\n", CHANGED, "StrictHostKeyChecking=no"),
    "revoked for the bare name, known for the port": ("@revoked 127.0.0.1 {ed}\n{at} {ed}\n", REVOKED),
}


def prepare(folder, *certificate):
    server = Sshd(folder)
    for name, kind in (("other", "ed25519"), ("ca", "ed25519"), ("ecdsa", "ecdsa")):
        make_key(folder / name, kind)
    for name in ("host_key", "ca"):
        keygen("-k", "-f", folder / f"{name}.krl", folder / f"{name}.pub")
    certify(server.host_key, folder / "ca", "-h", *certificate)
    return server


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    server = prepare(tmp_path_factory.mktemp("plain"), "-n", "127.0.0.1")
    server.options.append(f"HostKey {make_key(server.folder / 'rsa', 'rsa', '-b', '2048')}")
    with server:
        yield server


@pytest.fixture(scope="module")
def certified(tmp_path_factory):
    server = prepare(tmp_path_factory.mktemp("certified"), "-n", "127.0.0.1,*.lab.test")
    server.options.append(f"HostCertificate {server.host_key}-cert.pub")
    with server:
        yield server


async def verdicts(server, file, text, *options):
    """Whether ssh accepts the host, and the type of tunnelkit's error."""
    at, salt = f"[127.0.0.1]:{server.port}", bytes(range(20))
    names = {path.stem: public(path.with_suffix("")) for path in server.folder.glob("*.pub")}
    names |= {
        "at": at,
        "port": server.port,
        "file": file,
        "folder": server.folder,
        "ed": names["host_key"],
        "ed_base64": names["host_key"].split()[1],
        "certificate": names["host_key-cert"],
        "hashed": "|1|"
        + "|".join(base64.b64encode(b).decode() for b in (salt, hmac.digest(salt, at.encode(), "sha1"))),
    }
    options = [option.format(**names) for option in options]
    options += [f"UserKnownHostsFile={file}", "GlobalKnownHostsFile=none", "StrictHostKeyChecking=yes"]
    content = text.format(**names).encode(errors="surrogateescape")

    # With no way to log in, ssh says "Permission denied" exactly when it has accepted the host.
    file.write_bytes(content)
    flags = [f"-o{option}" for option in (*options, "BatchMode=yes", "PubkeyAuthentication=no")]
    command = [need_newest_openssh("ssh"), "-F", "none", *flags, f"ssh://{server.address}"]
    accepted = b"Permission denied" in subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stderr

    file.write_bytes(content)
    try:
        async with tunnelkit.open(server.address, key=server.key, ssh_config="none", ssh_option=options):
            return accepted, OK
    except tunnelkit.HostKeyError as error:
        return accepted, type(error)


@pytest.mark.parametrize("case", PLAIN)
async def test_a_host_with_plain_keys(plain, home, case):
    text, expected, *options = PLAIN[case]
    assert await verdicts(plain, home / "hosts", text, *options) == (expected is OK, expected)


@pytest.mark.parametrize("case", CERTIFIED)
async def test_a_host_with_a_certificate(certified, home, case):
    text, expected, *options = CERTIFIED[case]
    assert await verdicts(certified, home / "hosts", text, *options) == (expected is OK, expected)


@pytest.mark.parametrize("case", BAD_CERTIFICATES)
async def test_a_bad_certificate_counts_for_nothing(home, case):
    server = prepare(home / "server", *BAD_CERTIFICATES[case])
    server.options.append(f"HostCertificate {server.host_key}-cert.pub")
    with server:
        assert await verdicts(server, home / "hosts", CA) == (False, UNKNOWN)
        assert await verdicts(server, home / "hosts", CA + "{at} {ed}\n") == (True, OK)


@pytest.mark.parametrize("case", DELIBERATE)
async def test_the_documented_differences_are_real(plain, home, case):
    text, expected, *options = DELIBERATE[case]
    assert await verdicts(plain, home / "hosts", text, *options) == (expected is not OK, expected)
