import base64
import contextlib
import json
import textwrap

import asyncssh
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunnelkit.config.values import is_inline_key
from tunnelkit.ssh import agent_filter as agent
from tunnelkit.ssh.login import keytext
from tunnelkit.ssh.trust import known_hosts

MANGLED = {
    "as it is": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "no last newline": str.strip,
    "leading newline": lambda text: "\n" + text,
    "literal backslash n": lambda text: text.replace("\n", "\\n"),
    "literal CRLF": lambda text: text.replace("\n", "\\r\\n"),
    "spaces": lambda text: text.replace("\n", " "),
    "no breaks": lambda text: text.replace("\n", ""),
    "indented": lambda text: textwrap.indent(text, "    "),
    "quoted": lambda text: f"'{text}'",
    "JSON": json.dumps,
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "base64 in lines": lambda text: base64.encodebytes(text.encode()).decode(),
    "BOM": lambda text: "\ufeff" + text,
}


@pytest.fixture(scope="module")
def key():
    return asyncssh.generate_private_key("ecdsa-sha2-nistp256")


@pytest.mark.parametrize("mangling", MANGLED)
def test_mangled_text_is_repaired(key, mangling):
    for form, passphrase in (("openssh", None), ("pkcs1-pem", None), ("pkcs1-pem", "pw"), ("pkcs8-pem", "pw")):
        text = MANGLED[mangling](key.export_private_key(form, passphrase).decode())
        assert is_inline_key(text)
        assert asyncssh.import_private_key(keytext.normalise(text.encode()), passphrase) == key


@pytest.mark.parametrize("kind", ["ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp521", "ssh-rsa"])
def test_a_key_without_its_armour_is_given_one(kind):
    key = asyncssh.generate_private_key(kind)
    for form, passphrase in [("pkcs8-der", None), ("pkcs8-der", "pw")] + [("pkcs1-der", None)] * (
        kind != "ssh-ed25519"
    ):
        binary = key.export_private_key(form, passphrase)
        for data in (binary, base64.b64encode(binary)):
            assert asyncssh.import_private_key(keytext.normalise(data), passphrase) == key


def test_no_begin_line_from_outside_reaches_asyncssh_which_would_compile_it():
    header = b"\n-----BEGIN [a--b](x*)* PRIVATE KEY-----\n"
    assert b"(x*)*" not in keytext.normalise(b"0\x82..\x02\x01\x000" + header)
    with pytest.raises(keytext.BadKey):
        keytext.normalise(b"0\x82" + header)
    with pytest.raises(ValueError, match="not TYPE KEY"):
        known_hosts.public_key(b"-----BEGIN (x*)*-cert-v01@CERTIFICATE-----")


PIECES = [
    b"-----BEGIN ",
    b"-----END ",
    b"RSA PRIVATE KEY-----",
    b"\\n",
    b"\n",
    b" ",
    b"AAAA",
    b"\xff\xfe",
    b"|1|",
    b"|",
]
PIECES += [b"@revoked ", b"* ", b"ssh-ed25519 ", b"ssh-rsa ", b"A" * 44, b"\x0b", b"\x0c", b"\x0d", b"\0\0\0\1"]
junk = st.lists(st.sampled_from(PIECES) | st.binary(max_size=8), max_size=12).map(b"".join)


@given(junk)
def test_any_key_text_is_repaired_for_good_or_refused(data):
    with contextlib.suppress(keytext.BadKey):
        pem = keytext.normalise(data)
        assert keytext.normalise(pem) == pem


@given(data=junk)
def test_no_known_hosts_line_hides_the_next(key, data):
    found = known_hosts.find(b"\n" + data + b"\nh " + key.export_public_key(), "file", ["h"], lambda *_: None)
    assert found[-1].key.public_data == key.public_data


@given(junk, junk)
async def test_only_a_listing_reaches_the_agent_when_no_key_is_allowed(message, reply):
    async def real_agent(passed):
        assert passed == b"\x0b"
        return reply

    assert await agent.answer(message, real_agent, set(), pytest.fail) in (b"\x05", b"\x0c\0\0\0\0")
