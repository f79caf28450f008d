"""Passwords, certificates, company configs and odd servers. Real ssh gets in with the same ssh_config."""

import asyncio
import base64
import contextlib

import asyncssh
import pytest

import tunnelkit
from tests.lab import command
from tests.lab.keys import certify, fingerprint
from tests.lab.named import own_folder  # noqa: F401
from tests.lab.programs import need, need_newest_openssh
from tests.lab.ssh import both_get_in, script, ssh, write_config
from tests.lab.sshd import make_key, public
from tests.lab.waiting import eventually
from tunnelkit import AuthError, GatewayError, HostKeyError, SettingsError, UnknownHostKeyError
from tunnelkit.ssh.trust import pin_types


async def anyone(say):
    return True


def askpass(home, answer):
    return {"SSH_ASKPASS": str(script(home / "askpass", f"echo {answer}")), "SSH_ASKPASS_REQUIRE": "force"}


@pytest.mark.parametrize("question", ["Mot de passe :", "Contraseña:", "密码：", "LDAP login for code@corp:"])
def test_a_given_password_answers_a_lone_hidden_question_in_any_language(make_quiz, home, question):
    config = write_config(home, make_quiz(rounds=[{question: "secret"}]).trusted_in(home))
    assert ssh("-F", config, "box", "true", env=askpass(home, "secret")).returncode == 0
    with tunnelkit.open("box", ssh_config=config, password="secret") as tunnel:
        assert tunnel.status().ready


@pytest.mark.parametrize("question", ["Verification code:", "Passcode or option (1-3):", "OTP:", "Code à usage unique"])
async def test_it_is_not_spent_on_a_code(make_quiz, connect, question):
    quiz = make_quiz(rounds=[{question: "1"}])
    with pytest.raises(AuthError):
        await connect(quiz, password="secret")
    assert quiz.heard == []


def test_an_expired_password_gives_the_servers_reason(make_quiz, home):
    config = write_config(home, make_quiz("old", expired="Aged out by the directory").trusted_in(home))
    assert "Aged out" in ssh("-F", config, "box", "true", env=askpass(home, "old")).stderr
    with pytest.raises(AuthError, match=r"(?s)Aged out by the directory.*log in once with ssh"):
        tunnelkit.start("box", ssh_config=config, password="old")


def test_askpass_answers_for_passwords_passphrases_and_hosts(make_quiz, make_sshd, home):
    both_get_in(write_config(home, make_quiz("secret").trusted_in(home)), env=askpass(home, "secret"))
    server, locked = make_sshd(), make_key(home / "locked", "ed25519", "-N", "secret", "-a", "1")
    server.authorized_keys.write_text(public(locked) + "\n" + public(server.key))
    both_get_in(write_config(home, server, f"IdentityFile {locked}"), env=askpass(home, "secret"))
    both_get_in(write_config(home, server, "UserKnownHostsFile /dev/null"), env=askpass(home, "yes"))


@pytest.mark.parametrize(
    ("variables", "is_asked"),
    [({}, False), ({"DISPLAY": ":9"}, True), ({"DISPLAY": ":9", "SSH_ASKPASS_REQUIRE": "never"}, False)],
)
def test_askpass_is_used_where_ssh_uses_it(make_quiz, home, monkeypatch, variables, is_asked):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    config = write_config(home, make_quiz("secret").trusted_in(home))
    env = {"SSH_ASKPASS": askpass(home, "secret")["SSH_ASKPASS"]} | variables
    assert (ssh("-F", config, "box", "true", env=env).returncode == 0) == is_asked
    assert (command.tunnelkit("remote", "-F", config, "box", "--", "true", env=env).returncode == 0) == is_asked


@pytest.mark.parametrize("way", ["certificate first", "key first", "in ssh_config", "key in the agent", "beside"])
def test_a_certificate_is_paired_with_its_key(make_sshd, make_agent, home, way):
    authority, key = make_key(home / "ca"), make_key(home / "key")
    server = make_sshd(f"TrustedUserCAKeys {authority}.pub")
    signed = certify(key, authority, "-n", server.user)
    if way != "beside":
        signed = signed.rename(home / "signed.pub")
    lines, flags = ["IdentityFile none"], {"certificate first": [signed, key], "key first": [key, signed]}.get(way, [])
    if way == "in ssh_config":
        lines = [f"IdentityFile {signed}", f"IdentityFile {key}"]
    elif way == "key in the agent":
        make_agent(key)
        lines = [f"IdentityFile {key}.pub", f"CertificateFile {signed}"]
    elif way == "beside":
        flags = [key]
    both_get_in(write_config(home, server, *lines), *(f"-i{path}" for path in flags))


def test_a_key_that_is_limited_to_this_host_logs_in(sshd, make_agent, home):
    make_agent().add("-H", sshd.known_hosts, "-h", "127.0.0.1", sshd.key)
    both_get_in(write_config(home, sshd, "IdentityFile none"))


@pytest.mark.parametrize(
    "lines",
    [
        ["CanonicalizeHostname yes"],
        ["NoHostAuthenticationForLocalhost yes", "UserKnownHostsFile /dev/null"],
        ["VerifyHostKeyDNS ask"],  # ssh asks DNS about a name only, and this is an address.
        ["ControlMaster auto", "ControlPath ~/%C", "UpdateHostKeys no", "GSSAPIAuthentication no"],
    ],
    ids=lambda lines: lines[0].split()[0],
)
def test_keywords_that_tools_write(sshd, home, lines):
    both_get_in(write_config(home, sshd, *(line.replace("~", str(home)) for line in lines)))


async def test_an_unknown_host_is_told_that_dns_does_not_vouch(sshd, connect):
    with pytest.raises(UnknownHostKeyError, match="DNS does not vouch"):
        await connect(sshd, known_hosts="", ssh_option="VerifyHostKeyDNS yes")


@pytest.mark.parametrize(
    "prints", ["the key", "the key that it is given", "nothing", "another", "a revocation", "fails"]
)
def test_known_hosts_command_decides_as_it_does_for_ssh(sshd, home, prints):
    body = {
        "the key": f'echo "$1 {public(sshd.host_key)}"',
        "the key that it is given": '[ $2 = NONE ] || echo "$1 $2 $3"',
        "nothing": "",
        "another": f'echo "$1 {public(make_key(home / "other"))}"',
        "a revocation": f'echo "@revoked * {public(sshd.host_key)}"; cat {sshd.known_hosts}',
        "fails": f"cat {sshd.known_hosts}; exit 3",
    }[prints]
    tokens = "%H %t %K" if "given" in prints else "%H"
    lines = [f"KnownHostsCommand {script(home / 'hosts', body)} {tokens}", "UserKnownHostsFile /dev/null"]
    config, gets_in = write_config(home, sshd, *lines), prints.startswith("the key")
    assert (ssh("-F", config, "box", "true").returncode == 0) == gets_in
    with contextlib.nullcontext() if gets_in else pytest.raises(HostKeyError):
        tunnelkit.start("box", ssh_config=config).close()


def test_doctor_points_from_control_master_to_named_tunnels(sshd, home):
    config = write_config(home, sshd, "ControlMaster auto", f"ControlPath {home}/%C")
    done = command.tunnelkit("doctor", "-F", config, "box")
    assert done.returncode == 0 and "ControlMaster has no effect" in done.stdout and "--name" in done.stdout


def test_a_colon_in_a_user_name_is_sent_and_masked(make_quiz, home):
    quiz = make_quiz(approve=anyone).trusted_in(home)
    config = write_config(home, quiz)
    shown = both_get_in(config, "-v", gateway="ann:db7@box")
    assert quiz.users == ["ann:db7"] * 2
    for words in (["open", "db:1", "--detach", "--json", "-v"], ["doctor"], ["doctor", "--json"]):
        done = command.tunnelkit(words[0], "ann:db7@box", *words[1:], "-F", config)
        shown += done.stdout + done.stderr
    shown += command.tunnelkit("ls").stdout + "".join(path.read_text() for path in home.glob(".local/*/*/*.[jl][so]*"))
    assert "ann:***@box" in shown and ":db7" not in shown


@pytest.mark.parametrize("alias", ["22", "prod+eu/1", "büro", "a%b", "::1"])
def test_any_alias_that_ssh_takes(sshd, home, alias):
    both_get_in(write_config(home, sshd, host=alias), gateway=alias)


async def test_a_server_that_does_not_know_keepalives_is_alive_and_later_requests_get_their_replies(
    make_quiz, home, monkeypatch
):
    unknown = []

    def handle(self, kind, number, packet, known=asyncssh.SSHServerConnection._packet_handlers[80]):  # noqa: SLF001
        if b"keepalive" not in packet.get_remaining_payload():
            return known(self, kind, number, packet)
        unknown.append(number)
        self.send_packet(3, number.to_bytes(4))

    handlers = asyncssh.SSHServerConnection._packet_handlers | {80: handle}  # noqa: SLF001
    monkeypatch.setattr(asyncssh.SSHServerConnection, "_packet_handlers", handlers)
    monkeypatch.setattr(asyncssh.SSHServer, "server_requested", lambda *arguments: True)
    quiz = make_quiz(approve=anyone).trusted_in(home)
    async with tunnelkit.open(quiz.address, keepalive=0.2, **quiz.settings) as tunnel:
        await eventually(lambda: len(unknown) > 6)
        assert (await tunnel.forward("127.0.0.1:0:localhost:1", kind="reverse")).port
        assert tunnel.status().reconnects == 0
    config = write_config(home, quiz, "ServerAliveInterval 1", "ServerAliveCountMax 1")
    unknown.clear()
    control = await asyncio.create_subprocess_exec(need("ssh"), "-N", "-F", config, "box")
    await eventually(lambda: len(unknown) > 2 or control.returncode is not None)
    assert control.returncode is None
    control.kill()
    await control.wait()


@pytest.mark.parametrize("certificate", ["by an unknown authority", "expired", "for another name"])
def test_a_certificate_does_no_harm_to_a_key_that_is_known(make_sshd, home, certificate):
    authority, key, second = (make_key(home / name) for name in ("ca", "host", "second"))
    options = {"expired": ["-n", "127.0.0.1", "-V", "-2d:-1d"], "for another name": ["-n", "other"]}
    signed = certify(key, authority, "-h", *options.get(certificate, ["-n", "127.0.0.1"]))
    server = make_sshd(f"HostKey {second}", f"HostKey {key}", f"HostCertificate {signed}")
    trusted = f"@cert-authority * {public(authority)}\n" if certificate in options else ""
    server.known_hosts.write_text(f"{trusted}[127.0.0.1]:{server.port} {public(key)}\n")
    both_get_in(write_config(home, server))


def test_a_pin_of_a_later_key_type_does_not_get_the_address_banned(make_sshd, home, monkeypatch):
    rsa, ecdsa = make_key(home / "rsa", "rsa", "-b", "2048"), make_key(home / "ecdsa", "ecdsa")
    lines = [f"HostKey {rsa}", f"HostKey {ecdsa}", "PerSourcePenalties yes"]
    server = make_sshd(*lines, program=need_newest_openssh("sshd"))
    for _ in range(12):
        monkeypatch.setattr(pin_types, "_learnt", {})  # Each login is as that of a new process.
        tunnelkit.start(server.address, host_key=fingerprint(rsa), **server.settings | {"known_hosts": None}).close()
    assert server.count("Connection from 127") == 12 + 2
    both_get_in(write_config(home, server))


def test_a_server_with_only_an_exchange_that_we_lack_is_named_as_that(make_sshd, home):
    config = write_config(home, make_sshd("KexAlgorithms sntrup761x25519-sha512@openssh.com"))
    assert ssh("-F", config, "box", "true").returncode == 0
    with pytest.raises(GatewayError, match=r"offers only sntrup761.*tunnelkit does not have") as caught:
        tunnelkit.start("box", ssh_config=config)
    assert "older" not in str(caught.value)


def test_a_revoked_key_of_an_unknown_type_harms_nothing_else(sshd, home):
    kind = b"ssh-mldsa44-ed25519@openssh.com"
    line = f"{kind.decode()} {base64.b64encode(len(kind).to_bytes(4) + kind + bytes(64)).decode()}\n"
    config = write_config(home, sshd, f"RevokedHostKeys {home}/revoked")
    (home / "revoked").write_text(line)
    tunnelkit.start("box", ssh_config=config).close()
    (home / "revoked").write_text(line + public(sshd.host_key))
    with pytest.raises(tunnelkit.RevokedHostKeyError):
        tunnelkit.start("box", ssh_config=config)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("ssh_pkey", "key"), ("ssh_private_key_password", "key_passphrase"), ("timeout", "connect_timeout")],
)
def test_another_librarys_keyword_leads_to_ours(theirs, ours):
    with pytest.raises(SettingsError, match=rf"Did you mean {ours}\?"):
        tunnelkit.open("box", **{theirs: "1"})


@pytest.mark.parametrize("is_in_agent", [False, True])
def test_a_certificate_in_the_pub_file_is_offered(make_sshd, make_agent, home, is_in_agent):
    authority, key = make_key(home / "authority"), make_key(home / "id")
    server = make_sshd(f"TrustedUserCAKeys {authority}.pub")
    certificate = certify(key, authority, "-n", server.user)
    certificate.rename(home / "aside")
    if is_in_agent:
        make_agent(key)
    (home / "aside").rename(f"{key}.pub")
    both_get_in(write_config(home, server, f"IdentityFile {key}"))


@pytest.mark.parametrize("only_named", [False, True])
def test_six_wrong_key_files_do_not_keep_out_the_agents_key(make_sshd, make_agent, home, only_named):
    server = make_sshd()
    make_agent(server.key)
    lines = [f"IdentityFile {make_key(home / f'wrong{number}')}" for number in range(6)]
    lines += [f"IdentityFile {server.key}", "IdentitiesOnly yes"] * only_named
    both_get_in(write_config(home, server, *lines))
    assert server.count("Failed publickey") == 0


def test_a_full_agent_does_not_keep_out_the_second_key_file(sshd, make_agent, home):
    wrong, *others = (make_key(home / f"wrong{number}") for number in range(7))
    make_agent(*others)
    config = write_config(home, sshd, f"IdentityFile {wrong}", f"IdentityFile {sshd.key}")
    assert command.tunnelkit("remote", "-F", config, "box", "--", "echo in").stdout == "in\n"


def test_an_alias_with_colons_is_a_host_and_a_mistyped_port_is_still_explained(sshd, home):
    config = write_config(home, sshd, host="i-*")
    both_get_in(config, gateway="i-0abc::eu-west-1")
    done = command.tunnelkit("open", "-F", config, "box:ssh", "db:5432")
    assert done.returncode == 2 and "a port is a number" in done.stderr
