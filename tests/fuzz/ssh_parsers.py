"""Coverage-guided fuzzing of the parsers in tunnelkit.ssh. Needs atheris, and is not collected by pytest.

python -m tests.fuzz.ssh_parsers {ssh_config,known_hosts,key_text,agent} -max_total_time=120
"""

import asyncio
import base64
import contextlib
import hmac
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tunnelkit", "asyncssh.public_key", "asyncssh.packet", "asyncssh.asn1"]):
    from tests.lab.ssh_config import resolve_text
    from tunnelkit.config.values import fingerprint
    from tunnelkit.errors import SettingsError
    from tunnelkit.ssh import agent_filter as agent
    from tunnelkit.ssh.login import keyring, keytext
    from tunnelkit.ssh.ssh_config import keywords
    from tunnelkit.ssh.trust import known_hosts

import asyncssh
from asyncssh.packet import String, UInt32

KEYS = [asyncssh.generate_private_key(kind) for kind in ("ssh-ed25519", "ecdsa-sha2-nistp256", "ssh-rsa")]
CERTIFICATE = KEYS[1].generate_user_certificate(KEYS[0], "id", principals=["h"])
ALLOWED = {fingerprint(KEYS[0].public_data)}
LOOP = asyncio.new_event_loop()


def ssh_config(data):
    with contextlib.suppress(SettingsError):
        assert 0 < resolve_text("h", data).port < 65536


def hosts(data):
    for record in known_hosts.find(data, "file", ["[h]:2222", "h"], lambda number, why: None):
        assert record.key.get_algorithm() and fingerprint(record.key.public_data)


def key_text(data):
    with contextlib.suppress(keytext.BadKey):
        pem = keytext.normalise(data)
        assert pem.isascii() and keytext.normalise(pem) == pem
        keytext.public_half(pem)
        asyncssh.load_keypairs([keyring.import_key(pem, None)])


def agent_message(data):
    request, _, reply = data.partition(b"<reply>")

    async def real_agent(message):
        assert message == b"\x0b" or message[0] == 13
        if message[0] == 13:
            assert known_hosts.key_fingerprint(message[5 : 5 + int.from_bytes(message[1:5])]) in ALLOWED
        return reply

    assert LOOP.run_until_complete(agent.answer(request, real_agent, ALLOWED, lambda key: None))[0] in (5, 12, 14)


def seeds():
    lines = [key.export_public_key() for key in KEYS] + [CERTIFICATE.export_certificate()]
    blobs = [key.public_data for key in (*KEYS, CERTIFICATE)]
    hashed = b"|1|%s|%s " % (base64.b64encode(bytes(20)), base64.b64encode(hmac.digest(bytes(20), b"h", "sha1")))
    private = [key.export_private_key(form) for key in KEYS for form in ("openssh", "pkcs8-pem", "pkcs8-der")]
    private += [KEYS[1].export_private_key(form, "secret") for form in ("pkcs1-pem", "pkcs8-pem")]
    arguments = ("yes", "10", "~/%h-%p/${HOME}", "u@[::1]:22,b", "80 a:80", "+a*,b")
    return {
        "ssh_config": [
            f"{head}\n {name} {argument}\n".encode()
            for name in keywords.KEYWORDS
            for head, argument in zip(("Host h !x", 'Match final host "h*" !user u') * 3, arguments, strict=True)
        ],
        "known_hosts": [
            start + line for line in lines for start in (b"[h]:2222,!x ", b"@revoked * ", b"@cert-authority ? ", hashed)
        ],
        "key_text": [*private, *lines, base64.b64encode(private[0]), private[0].replace(b"\n", b"\\n")],
        "agent": [b"\x0d" + String(blob) + String("data") + UInt32(0) + b"<reply>\x0e" for blob in blobs]
        + [b"\x0b<reply>\x0c" + UInt32(len(blobs)) + b"".join(String(blob) + String("note") for blob in blobs)],
    }


PARSERS = {"ssh_config": ssh_config, "known_hosts": hosts, "key_text": key_text, "agent": agent_message}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in PARSERS:
        sys.exit(__doc__)
    corpus = tempfile.mkdtemp(prefix=f"fuzz-{sys.argv[1]}-")  # kept, with any input that fails
    for number, seed in enumerate(seeds()[sys.argv[1]]):
        Path(corpus, str(number)).write_bytes(seed)
    flags = ["-timeout=10", f"-artifact_prefix={corpus}/", *sys.argv[2:]]
    warnings.simplefilter("error", FutureWarning)
    atheris.Setup([sys.argv[0], *flags, corpus], atheris.instrument_func(PARSERS[sys.argv[1]]))
    atheris.Fuzz()
