"""Logging in with a key that never leaves SoftHSM, which is a real PKCS#11 token in software."""

import os
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization

from tests.lab.command import Running, tunnelkit
from tests.lab.extras import with_extras
from tests.lab.keys import certify
from tests.lab.programs import need
from tests.lab.ssh import both_get_in, script, write_config
from tests.lab.sshd import make_key, public
from tests.lab.target import exchange
from tests.lab.waiting import until

pytestmark = pytest.mark.timeout(600)  # The first of these compiles an extra.
PIN = "s3cret-pin"


class Token:
    """It holds one key, of which only the public half is left in the file `key`.pub."""

    def __init__(self, home, kind):
        tool = need("softhsm2-util")
        self.provider = "/usr/lib/softhsm/libsofthsm2.so"
        self.folder, self.key, self.asked = home / "tokens", make_key(home / "card", kind), home / "asked"
        self.folder.mkdir()
        (home / "softhsm2.conf").write_text(f"directories.tokendir = {self.folder}\n")
        self.variables = with_extras() | {"SOFTHSM2_CONF": str(home / "softhsm2.conf")}
        private = serialization.load_ssh_private_key(self.key.read_bytes(), None)
        formats = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        self.key.write_bytes(private.private_bytes(*formats))
        for words in (
            ["--init-token", "--free", "--so-pin", PIN],
            ["--import", self.key, "--token", "card", "--id", "01"],
        ):
            command = [tool, *words, "--label", "card", "--pin", PIN]
            subprocess.run(command, env=os.environ | self.variables, check=True, capture_output=True)
        self.key.unlink()

    def typing(self, pin):
        """The variables with which every question gets this answer, and is noted in `asked`."""
        program = script(self.asked.with_name("askpass"), f'echo "$1" >> {self.asked}; echo {pin}')
        return self.variables | {"SSH_ASKPASS": str(program), "SSH_ASKPASS_REQUIRE": "force"}

    @property
    def questions(self):
        return self.asked.read_text().splitlines() if self.asked.exists() else []


@pytest.fixture
def token(home, request):
    return Token(home, getattr(request, "param", "ecdsa"))


@pytest.fixture
def server(make_sshd, token):
    """It takes only the token's key."""
    server = make_sshd()
    server.authorized_keys.write_text(public(token.key) + "\n")
    return server


@pytest.fixture
def config(home, server, token):
    return write_config(home, server, "IdentityFile none", f"PKCS11Provider {token.provider}")


@pytest.mark.parametrize("token", ["rsa", "ecdsa"], indirect=True)
def test_it_gets_in_where_ssh_does(token, config):
    both_get_in(config, env=token.typing(PIN))


@pytest.mark.parametrize("token", ["ed25519"], indirect=True)
def test_the_flag_and_a_pin_from_the_environment(token, server, home):
    words = ["ssh", "-F", write_config(home, server, "IdentityFile none"), "-I", token.provider, "-v", "box", "echo in"]
    done = tunnelkit(*words, env=token.variables | {"TUNNELKIT_KEY_PASSPHRASE": PIN})
    assert done.stdout == "in\n" and PIN not in done.stderr


def test_a_public_file_and_its_certificate_pick_the_tokens_key(token, make_sshd, home):
    authority = make_key(home / "authority")
    server = make_sshd(f"TrustedUserCAKeys {authority}.pub")
    certify(token.key, authority, "-n", server.user)
    lines = [f"IdentityFile {token.key}.pub", "IdentitiesOnly yes", f"PKCS11Provider {token.provider}"]
    done = tunnelkit("remote", "-F", write_config(home, server, *lines), "box", "--", "echo in", env=token.typing(PIN))
    assert done.stdout == "in\n"


def test_the_pin_is_asked_for_once_and_serves_after_an_outage(token, server, config, make_link, echo):
    link = make_link(server)
    with Running(
        "open", "box", echo.address, "-F", config, "-p", link.port, "--json", env=token.typing(PIN)
    ) as running:
        port = running.ready()["forwards"][0]["port"]
        link.cut()
        until(lambda: running.log.count("Connected to") == 2, "the next link")
        assert exchange(port) == b"ping"
    assert (token.questions, server.count("Accepted publickey")) == (["PIN for the token card: "], 2)


def test_a_wrong_pin_is_tried_once_and_none_is_asked_for_a_key_that_would_not_do(token, server, config):
    words = ["open", "box", "db:5432", "-F", config, "--connect-retries", "3"]
    done = tunnelkit(*words, env=token.typing("wrong"))
    assert (done.returncode, len(token.questions)) == (12, 1) and "the PIN is wrong" in done.stderr
    server.authorized_keys.write_text("")
    assert (tunnelkit(*words, env=token.typing(PIN)).returncode, len(token.questions)) == (12, 1)


def test_a_provider_that_cannot_be_used_is_explained_only_if_the_login_fails(sshd, home):
    words = ["remote", "box", "-F", write_config(home, sshd, "PKCS11Provider /missing.so")]
    assert tunnelkit(*words, "--", "echo in").stderr == ""
    wrong = [*words, "-i", make_key(home / "wrong"), "--", "true"]
    assert "tunnelkit[pkcs11]" in tunnelkit(*wrong).stderr
    assert "/missing.so cannot be used" in tunnelkit(*wrong, env=with_extras()).stderr
