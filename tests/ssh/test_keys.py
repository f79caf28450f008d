import re
import shutil
import socket

import asyncssh
import pytest

import tunnelkit
from tests.lab.keys import certify, fingerprint
from tests.lab.sshd import Sshd, make_key, public
from tests.lab.waiting import eventually
from tunnelkit import AuthError
from tunnelkit.links import dialler
from tunnelkit.ssh.login import keyring

KINDS = {"ed25519": (), "ecdsa": (), "rsa": ("-b", "2048")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Takes the keys named in KINDS, `locked` (passphrase "open sesame"), and certificates from `ca`."""
    folder = tmp_path_factory.mktemp("keys")
    server = Sshd(folder, f"TrustedUserCAKeys {make_key(folder / 'ca')}.pub", "MaxAuthTries 3")
    keys = [make_key(folder / kind, kind, *options) for kind, options in KINDS.items()]
    keys += [make_key(folder / "locked", "ed25519", "-N", "open sesame", "-a", "1"), server.key]
    server.authorized_keys.write_text("".join(public(key) + "\n" for key in keys))
    server.strangers = [make_key(folder / f"stranger{number}") for number in range(7)]
    with server:
        yield server


def install(key, path):
    path.parent.mkdir(exist_ok=True)
    shutil.copy(f"{key}.pub", f"{path}.pub")
    return shutil.copy(key, path)


@pytest.mark.parametrize("passphrase", [None, "sésame"])
@pytest.mark.parametrize("form", ["openssh", "pkcs1-pem", "pkcs8-pem"])
@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_and_form_logs_in(server, connect, kind, form, passphrase):
    if (kind, form) == ("ed25519", "pkcs1-pem"):
        form = "pkcs8-der"  # Ed25519 has no traditional PEM form
    key = asyncssh.read_private_key(server.folder / kind)
    file = server.folder / f"{kind}-{form}"
    file.write_bytes(key.export_private_key(form, passphrase, rounds=1, ignore_few_rounds=True))
    assert await connect(server, key=file, key_passphrase=passphrase)
    if passphrase:
        with pytest.raises(AuthError, match="no passphrase was given"):
            await connect(server, key=file)
        with pytest.raises(AuthError, match="passphrase is wrong"):
            await connect(server, key=file, key_passphrase="wrong")


async def test_key_text_logs_in_and_is_not_written(server, connect, home, monkeypatch):
    monkeypatch.setenv("TUNNELKIT_KEY", server.key.read_text().replace("\n", "\\n"))
    assert await connect(server, key=None)
    assert list(home.iterdir()) == []


async def test_each_mistake_has_its_own_message(server, connect, home):
    text = server.key.read_text()
    for key, message in [
        (home / "nothing", "nothing does not exist"),
        (home, "cannot be read"),
        (f"{server.key}.pub", "is a public key"),
        (public(server.key), "is a public key"),
        ("PuTTY-User-Key-File-3: ssh-ed25519\nEncryption: none\n", "puttygen"),
        (text[:200], "cut short"),
        (text[:60] + "!" + text[61:], "damaged"),
        (text[:107] + text[178:], "damaged"),
        ("/dev/zero", "larger than"),
        (server.strangers[0], "Offered: .*stranger0 .*" + re.escape(fingerprint(server.strangers[0]))),
    ]:
        with pytest.raises(AuthError, match=message):
            await connect(server, key=key)


async def test_a_passphrase_is_asked_for_until_right_and_not_again_on_a_reconnect(server, make_link):
    link, answers = make_link(server), ["open sesame", "wrong"]
    settings = server.settings | {"key": server.folder / "locked"}
    async with tunnelkit.open(link.address, on_prompt=lambda prompt: answers.pop(), **settings) as tunnel:
        link.cut()
        await eventually(lambda: tunnel.status().reconnects)
    assert answers == []


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
async def test_a_certificate_works_beside_its_key_with_key_text_and_in_the_agent(
    server, connect, make_agent, home, kind
):
    key = make_key(home / "id", kind, *KINDS[kind])
    certificate = certify(key, server.folder / "ca", "-n", server.user)
    assert await connect(server, key=key)
    assert await connect(server, key=key.read_text(), ssh_option=f"CertificateFile={certificate}")
    make_agent(key)
    assert await connect(server, key=None)


async def test_an_expired_or_missing_certificate_is_named(server, connect, make_agent, home):
    key = make_key(home / "id")
    certify(key, server.folder / "ca", "-n", server.user, "-V", "20200101:20200102Z")
    with pytest.raises(AuthError, match=r"id-cert\.pub expired at 2020-01-02"):
        await connect(server, key=key)
    with pytest.raises(AuthError, match="gone cannot be read"):
        await connect(server, key=key.read_text(), ssh_option=f"CertificateFile={home}/gone")
    make_agent(key)
    with pytest.raises(AuthError, match="expired at 2020-01-02"):
        await connect(server, key=None)


@pytest.mark.parametrize("renewed", ["certificate", "agent"])
async def test_a_rejected_login_waits_for_new_keys(server, make_link, make_agent, home, monkeypatch, renewed):
    monkeypatch.setattr(dialler, "POLL", 0.01)
    polls, changed = [], keyring.KeyReads.have_changed
    monkeypatch.setattr(keyring.KeyReads, "have_changed", lambda self: polls.append(1) or changed(self))
    link, key, agent = make_link(server), make_key(home / "id"), make_agent(server.key)
    certify(key, server.folder / "ca", "-n", server.user)
    settings = server.settings | {"key": key if renewed == "certificate" else None}
    async with tunnelkit.open(link.address, on_prompt=pytest.fail, **settings) as tunnel:
        certify(key, server.folder / "ca", "-n", server.user, "-V", "-2d:-1d")
        agent.add("-D")
        link.cut()
        await eventually(lambda: len(polls) > 5)
        assert (tunnel.status().state, link.accepted) == ("reconnecting", 2)
        certify(key, server.folder / "ca", "-n", server.user)
        agent.add(server.key)
        await eventually(lambda: tunnel.status().state == "up")


async def test_a_full_agent_locks_out_no_named_key(server, connect, make_agent, home):
    agent = make_agent(*server.strangers)
    assert await connect(server)
    assert await connect(server, key=None, ssh_option=f"IdentityFile={server.key}")
    with pytest.raises(AuthError, match=r"too many authentication failures.*agent key"):
        await connect(server, key=None)
    agent.add(install(server.key, home / ".ssh/id_ed25519"))
    assert await connect(server, key=None)


async def test_only_named_keys_are_offered(server, connect, make_agent):
    make_agent(server.key)
    assert await connect(server, key=None)
    for narrowed in ({"ssh_option": "IdentitiesOnly=yes"}, {"ssh_option": "IdentityAgent=none"}, {"key": []}):
        with pytest.raises(AuthError, match="no key or password to offer"):
            await connect(server, **{"key": None} | narrowed)
    with pytest.raises(AuthError):
        await connect(server, key=server.strangers[0])


async def test_ssh_config_may_name_a_missing_file_a_public_key_and_an_agent(server, connect, make_agent, monkeypatch):
    monkeypatch.setenv("OTHER_AGENT", make_agent(server.key).path)
    monkeypatch.delenv("SSH_AUTH_SOCK")
    options = ["IdentityFile=~/missing", f"IdentityFile={server.key}.pub", "IdentityAgent=$OTHER_AGENT"]
    assert await connect(server, key=None, ssh_option=[*options, "IdentitiesOnly=yes"])


async def test_a_locked_default_key_is_reported_and_asked_for_last(server, connect, home):
    install(server.folder / "locked", home / ".ssh/id_ed25519")
    with pytest.raises(AuthError, match="id_ed25519 is encrypted"):
        await connect(server, key=None)
    install(server.folder / "rsa", home / ".ssh/id_rsa")
    asked = []
    assert await connect(server, key=None, on_prompt=asked.append)
    assert asked == []


@pytest.mark.parametrize("state", ["dead", "hung"])
async def test_a_broken_agent_does_not_block_a_key_file(server, connect, home, stack, monkeypatch, state):
    monkeypatch.setattr(keyring, "AGENT_TIMEOUT", 0.05)
    monkeypatch.setenv("SSH_AUTH_SOCK", str(home / "agent"))
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(home / "agent"))
    if state == "hung":
        listener.listen()
    error, words = (AuthError, "does not answer") if state == "dead" else (tunnelkit.GatewayError, "for the ssh-agent")
    with pytest.raises(error, match=words):
        await connect(server, key=None, login_timeout=0.5 if state == "hung" else None)
    install(server.key, home / ".ssh/id_ed25519")
    assert await connect(server, key=None)
