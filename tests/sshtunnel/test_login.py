"""Keys, the agent, passwords and host keys."""

import logging
import shutil
import tempfile
import threading
import traceback

import paramiko
import pytest

import tunnelkit
from tests.lab.keys import certify, fingerprint
from tests.lab.programs import need_newest_openssh
from tests.lab.sshd import Sshd, make_key, public
from tests.lab.waiting import until
from tests.sshtunnel.steps import ours_only, reaches_echo, works, write_config
from tunnelkit.ssh.ssh_config import system

CLASSES = {"rsa": paramiko.RSAKey, "ecdsa": paramiko.ECDSAKey, "ed25519": paramiko.Ed25519Key}
MORE_THAN_SSHD_ALLOWS = 3
"""Wrong keys in an agent. This module's server hangs up after two."""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    return {
        "rsa": make_key(folder / "rsa", "rsa", "-b", "2048"),
        "ecdsa": make_key(folder / "ecdsa", "ecdsa"),
        "ed25519": make_key(folder / "ed25519"),
        "locked": make_key(folder / "locked", "ed25519", "-N", "open sesame", "-a", "1"),
        "locked pem": make_key(folder / "pem", "ecdsa", "-N", "open sesame", "-m", "PEM"),
    }


@pytest.fixture(scope="module")
def sshd(tmp_path_factory, keys):
    """A server that takes all of `keys`, and certificates that its own user key signs."""
    folder = tmp_path_factory.mktemp("sshd")
    with Sshd(folder, "MaxAuthTries 2", f"TrustedUserCAKeys {folder}/user_key.pub") as server:
        server.authorized_keys.write_text("".join(public(key) + "\n" for key in [server.key, *keys.values()]))
        yield server


@pytest.fixture
def stranger(home):
    """A key that the server rejects."""
    return make_key(home / "stranger")


@pytest.mark.parametrize("kind", CLASSES)
def test_a_key_as_an_object_and_as_a_file(make, keys, kind):
    key = CLASSES[kind].from_private_key_file(str(keys[kind]))
    assert works(make(ssh_pkey=key))
    assert works(make(ssh_pkey=str(keys[kind])))


def test_a_key_object_with_a_certificate(make, sshd, stranger):
    key = paramiko.Ed25519Key.from_private_key_file(str(stranger))
    key.load_certificate(str(certify(stranger, sshd.key, "-n", sshd.user)))
    assert works(make(ssh_pkey=key))


def test_a_key_object_from_the_agent(make, keys, make_agent, stack):
    make_agent(keys["rsa"])
    agent = paramiko.Agent()
    stack.callback(agent.close)
    assert works(make(ssh_pkey=agent.get_keys()[0], allow_agent=False))


@ours_only
def test_a_key_object_leaves_nothing_behind(package, make, keys, stranger, home, monkeypatch):
    folder = home / "a 100% odd folder"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    before = set(threading.enumerate())
    assert works(make(ssh_pkey=paramiko.Ed25519Key.from_private_key_file(str(keys["ed25519"]))))
    with pytest.raises(package.BaseSSHTunnelForwarderError, match="rejected"):
        make(ssh_pkey=paramiko.Ed25519Key.from_private_key_file(str(stranger))).start()
    assert list(folder.iterdir()) == []
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(("name", "argument"), [("locked", "ssh_private_key_password"), ("locked pem", "ssh_password")])
def test_an_encrypted_key(make, keys, name, argument):
    assert works(make(ssh_pkey=str(keys[name]), **{argument: "open sesame"}))
    with pytest.raises(ValueError):
        make(ssh_pkey=str(keys[name]), ssh_private_key_password="wrong")


def test_a_key_file_is_read_at_once_and_needs_no_passphrase(make, sshd, home):
    shutil.copy(sshd.key, home / "key")
    forwarder = make(ssh_pkey="~/key", ssh_private_key_password="not needed")
    (home / "key").unlink()
    assert works(forwarder)


@ours_only
def test_a_key_as_a_path_object_or_text(make, sshd):
    assert works(make(ssh_pkey=sshd.key))
    assert works(make(ssh_pkey=sshd.key.read_text()))


def test_a_rejected_or_missing_key_falls_back_to_the_agent(package, make, sshd, stranger, make_agent):
    make_agent(sshd.key)
    assert works(make(ssh_pkey=str(stranger)))
    assert works(make(ssh_pkey="/no/such/key"))
    with pytest.raises(package.BaseSSHTunnelForwarderError):
        make(ssh_pkey=str(stranger), allow_agent=False).start()


def test_an_agent_with_more_keys_than_the_server_will_look_at(make, sshd, home, make_agent):
    write_config(home, "Host other", "IdentityFile ~/other")
    make_agent(*[make_key(home / f"wrong{number}") for number in range(MORE_THAN_SSHD_ALLOWS)], sshd.key)
    assert works(make(ssh_pkey=None))


def test_key_folders(package, make, sshd, stranger, home, monkeypatch):
    (home / ".ssh").mkdir()
    shutil.copy(sshd.key, home / ".ssh" / "id_ed25519")
    assert works(make(ssh_pkey=str(stranger)))
    with pytest.raises(ValueError):
        make(ssh_pkey=None, host_pkey_directories=[])

    (home / ".ssh").rename(home / "keys")
    assert works(make(ssh_pkey=None, host_pkey_directories=["~/missing", "~/keys"]))
    monkeypatch.setattr(package, "DEFAULT_SSH_DIRECTORY", "~/keys")
    assert len(make(ssh_pkey=None).ssh_pkeys) == 1


def test_what_is_switched_off_stays_off_when_ssh_config_names_keys(package, make, sshd, home, make_agent):
    write_config(home, "Host other", "IdentityFile ~/other")
    shutil.copy(sshd.key, home / ".ssh" / "id_ed25519")
    make_agent(sshd.key)
    with pytest.raises(package.BaseSSHTunnelForwarderError):
        make(ssh_pkey=None, ssh_password="wrong", allow_agent=False, host_pkey_directories=[]).start()


def test_the_static_key_helpers(package, make, keys, make_agent):
    helpers = package.SSHTunnelForwarder
    expected = paramiko.ECDSAKey.from_private_key_file(str(keys["locked pem"]), "open sesame")
    key = helpers.read_private_key_file(str(keys["locked pem"]), "open sesame", paramiko.ECDSAKey)
    for member in ("get_name", "get_fingerprint", "get_base64", "asbytes"):
        assert getattr(key, member)() == getattr(expected, member)()
    assert works(make(ssh_pkey=key))
    assert helpers.read_private_key_file(str(keys["locked"])) is None
    assert helpers.read_private_key_file(str(keys["locked pem"]), "open sesame", paramiko.RSAKey) is None

    make_agent(keys["ed25519"])
    assert helpers.get_keys() == []
    assert [each.get_name() for each in helpers.get_keys(allow_agent=True)] == ["ssh-ed25519"]
    assert works(make(ssh_pkey=helpers.get_agent_keys()[0], allow_agent=False))


@pytest.mark.parametrize("has_key", [False, True])
@pytest.mark.parametrize("config", [[], ["Host other", "IdentityFile ~/other"], ["PasswordAuthentication no"]], ids=str)
def test_the_password_comes_last_and_is_sent_once(make, quiz, stranger, home, has_key, config):
    write_config(home, *config)
    key = str(stranger) if has_key else None
    with make(ssh_address_or_host=("127.0.0.1", quiz.port), ssh_pkey=key, ssh_password="s3cret") as forwarder:
        assert forwarder.is_active
    assert quiz.heard == ["s3cret"]


@ours_only
def test_a_password_by_keyboard_interactive(make, quiz):
    """The real package does not get into this gateway."""
    quiz.password = None
    quiz.rounds = [{"Password:": "s3cret"}]
    with make(ssh_address_or_host=("127.0.0.1", quiz.port), ssh_pkey=None, ssh_password="s3cret") as forwarder:
        assert forwarder.is_active


def test_a_wrong_password(package, make, quiz):
    with pytest.raises(package.BaseSSHTunnelForwarderError):
        make(ssh_address_or_host=("127.0.0.1", quiz.port), ssh_pkey=None, ssh_password="wrong").start()
    assert quiz.heard == ["wrong"]


@ours_only
def test_no_secret_is_shown(package, make, quiz, stranger, caplog):
    caplog.set_level(logging.DEBUG, "tunnelkit")
    package.create_logger(loglevel=package.TRACE_LEVEL)
    secret = "hunter2"
    text = stranger.read_text()
    gateway = ("127.0.0.1", quiz.port)
    forwarder = make(ssh_address_or_host=gateway, ssh_pkey=text, ssh_password=secret, ssh_private_key_password=secret)
    shown = [str(forwarder), repr(forwarder), repr(forwarder.ssh_pkeys)]
    for fail in (
        forwarder.start,
        lambda: make(ssh_pasword=secret),
        lambda: make(ssh_pkey=secret),
        lambda: make(ssh_pkey=text[:-60]),
    ):
        with pytest.raises((ValueError, package.BaseSSHTunnelForwarderError)) as raised:
            fail()
        shown += traceback.format_exception(raised.value)
    everything = "".join(shown) + caplog.text
    assert secret not in everything
    assert "PRIVATE KEY" not in everything
    assert text.splitlines()[3] not in everything


def test_ssh_host_key(package, make, sshd, stranger):
    assert works(make(ssh_host_key=paramiko.Ed25519Key.from_private_key_file(str(sshd.host_key))))
    with pytest.raises(package.BaseSSHTunnelForwarderError):
        make(ssh_host_key=paramiko.Ed25519Key.from_private_key_file(str(stranger))).start()


@ours_only
def test_ssh_host_key_as_text(package, make, sshd):
    assert works(make(ssh_host_key=fingerprint(sshd.host_key)))
    assert works(make(ssh_host_key=sshd.known_hosts.read_text()))
    with pytest.raises(package.BaseSSHTunnelForwarderError, match="host_key"):
        make(ssh_host_key="").start()


@ours_only
def test_a_host_key_is_recorded_and_must_not_change(package, make, sshd, stranger, home, monkeypatch):
    assert works(make())
    known_hosts = home / ".ssh" / "known_hosts"
    assert known_hosts.read_text() == f"[127.0.0.1]:{sshd.port} {public(sshd.host_key)}\n"

    known_hosts.write_text(f"[127.0.0.1]:{sshd.port} {public(stranger)}\n")
    with pytest.raises(package.BaseSSHTunnelForwarderError, match="ssh-keygen") as raised:
        make().start()
    assert isinstance(raised.value.__cause__, tunnelkit.ChangedHostKeyError)

    known_hosts.unlink()
    monkeypatch.setenv("TUNNELKIT_HOST_KEY_POLICY", "strict")
    with pytest.raises(package.BaseSSHTunnelForwarderError, match="unknown"):
        make().start()


@ours_only
@pytest.mark.parametrize("where", ["the user's file", "the system's file", "a jump host's block"])
@pytest.mark.parametrize("checking", ["yes", "ask"])
def test_the_default_never_weakens_strict_host_key_checking(package, make, sshd, home, monkeypatch, where, checking):
    line = f"StrictHostKeyChecking {checking}"
    if where == "a jump host's block":
        jump = ["Host jump", "HostName 127.0.0.1", f"Port {sshd.port}", f"IdentityFile {sshd.key}", line]
        write_config(home, "Host 127.0.0.1", "ProxyJump jump", *jump)
    elif where == "the system's file":
        monkeypatch.setattr(system, "SYSTEM_FILE", str(write_config(home, line).rename(home / "system")))
    else:
        write_config(home, line)
    logins = sshd.count("Accepted")
    with pytest.raises(package.BaseSSHTunnelForwarderError) as raised:
        make().start()
    assert isinstance(raised.value.__cause__, tunnelkit.UnknownHostKeyError)
    assert sshd.count("Accepted") == logins and not (home / ".ssh" / "known_hosts").exists()

    shutil.copy(sshd.known_hosts, home / ".ssh" / "known_hosts")
    assert works(make())


@ours_only
@pytest.mark.parametrize(("tries", "connections"), [(10, 1), (6, 2)])
@pytest.mark.parametrize("source", ["agent", "objects"])
def test_seven_keys_share_a_connection(make, make_sshd, make_link, make_agent, home, tries, connections, source):
    server = make_sshd(f"MaxAuthTries {tries}", "PerSourcePenalties yes", program=need_newest_openssh("sshd"))
    link = make_link(server)
    files = [*(make_key(home / f"wrong{number}") for number in range(6)), server.key]
    make_agent(*files)
    forwarder = make(ssh_address_or_host=("127.0.0.1", link.port), ssh_pkey=None)
    if source == "objects":
        forwarder.ssh_pkeys = [paramiko.Ed25519Key.from_private_key_file(str(file)) for file in files]
    with forwarder:
        assert link.accepted == connections
        link.cut()
        until(lambda: link.accepted > connections and forwarder.is_active)
        assert reaches_echo(forwarder.local_bind_port)
    assert link.accepted == connections + 1  # A reconnect leaves out the keys that used up the tries.


def test_a_key_that_was_read_equals_paramikos(package, sshd):
    key = package.SSHTunnelForwarder.read_private_key_file(str(sshd.key))
    assert key == paramiko.Ed25519Key(filename=str(sshd.key)) and key != paramiko.RSAKey.generate(1024)
