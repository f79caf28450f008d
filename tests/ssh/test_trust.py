import asyncio
import base64
import os
import random
import subprocess
import sys

import asyncssh
import pytest

import tunnelkit
from tests.lab.keys import certify, fingerprint, keygen
from tests.lab.sshd import make_key, public
from tests.lab.waiting import eventually
from tunnelkit import ChangedHostKeyError, HostKeyError, RevokedHostKeyError, UnknownHostKeyError
from tunnelkit.ssh.trust import known_hosts


@pytest.fixture
def other(home):
    return make_key(home / "other")


def entry(server, key=None):
    return f"[127.0.0.1]:{server.port} {public(key or server.host_key)}\n"


async def test_an_unknown_host_is_named_with_fingerprint_file_and_command(sshd, connect, home):
    with pytest.raises(UnknownHostKeyError) as caught:
        await connect(sshd, known_hosts=None)
    for part in (f"127.0.0.1:{sshd.port}", f"{home}/.ssh/known_hosts", f"tunnelkit trust {sshd.address}"):
        assert part in str(caught.value)
    assert str(caught.value).endswith(f"--host-key {fingerprint(sshd.host_key)}")


async def test_no_credential_goes_to_an_untrusted_host(make_quiz, connect, other):
    quiz = make_quiz("secret")
    for trust in ({"host_key": None}, {"host_key": fingerprint(other)}):
        with pytest.raises(HostKeyError):
            await connect(quiz, password="secret", **trust)
    assert quiz.heard == []


@pytest.mark.parametrize("nothing", ["", b"", []])
async def test_empty_known_hosts_does_not_fall_back_to_the_users_file(sshd, connect, home, nothing):
    (home / ".ssh").mkdir()
    (home / ".ssh/known_hosts").write_text(entry(sshd))
    with pytest.raises(UnknownHostKeyError, match="--host-key SHA256:"):
        await connect(sshd, known_hosts=nothing)


async def test_known_hosts_is_lines_a_path_or_sshs_own_files(sshd, connect, home):
    assert await connect(sshd, known_hosts=entry(sshd))
    assert await connect(sshd, known_hosts='"# scan\\n' + entry(sshd).strip() + '\\n"')
    assert await connect(sshd, known_hosts=sshd.known_hosts)
    (home / ".ssh").mkdir()
    (home / ".ssh/known_hosts2").write_text(entry(sshd), encoding="utf-16")
    assert await connect(sshd, known_hosts=None)
    assert await connect(sshd, known_hosts=None, ssh_option="UserKnownHostsFile=%d/.ssh/known_hosts2")


async def test_a_name_is_lower_cased_and_its_address_does_not_vouch_for_it(sshd, connect, other):
    gateway = f"{sshd.user}@LocalHost:{sshd.port}"
    assert await connect(sshd, gateway, known_hosts=f"localhost {public(sshd.host_key)}")
    with pytest.raises(ChangedHostKeyError):
        await connect(sshd, gateway, known_hosts=f"[localhost]:{sshd.port} {public(other)}\n{entry(sshd)}")
    with pytest.raises(ChangedHostKeyError):
        lines = f"localhost {public(sshd.host_key)}\n{entry(sshd, other)}"
        await connect(sshd, gateway, known_hosts=lines, ssh_option="CheckHostIP=yes")


async def test_a_bad_line_is_skipped_with_its_place(sshd, connect, home, caplog):
    (home / "hosts").write_text("# fine\nbroken\n" + entry(sshd))
    assert await connect(sshd, known_hosts=home / "hosts")
    assert f"{home}/hosts:2" in caplog.text


async def test_a_file_too_large_to_check_refuses(sshd, connect, monkeypatch):
    monkeypatch.setattr(known_hosts, "MAX_FILE", 10)
    with pytest.raises(HostKeyError, match="larger than"):
        await connect(sshd, host_key_policy="accept-new")


async def test_the_remedy_for_a_changed_key_works(sshd, connect, home, other):
    (home / "my hosts").write_text(entry(sshd, other))
    with pytest.raises(ChangedHostKeyError, match="my hosts:1") as caught:
        await connect(sshd, known_hosts=home / "my hosts", host_key_policy="accept-new")
    subprocess.run(str(caught.value).splitlines()[-1], shell=True, check=True, capture_output=True)
    assert await connect(sshd, known_hosts=home / "my hosts", host_key_policy="accept-new")


async def test_insecure_takes_a_changed_key_and_warns_but_not_a_revoked_one(sshd, connect, other, caplog):
    assert await connect(sshd, known_hosts=entry(sshd, other), host_key_policy="insecure")
    assert "not checked" in caplog.text
    with pytest.raises(RevokedHostKeyError):
        await connect(sshd, known_hosts=f"@revoked {entry(sshd)}", host_key_policy="insecure")


async def test_a_pin_overrides_known_hosts_and_policy_but_not_a_revocation(sshd, connect, home, other):
    assert await connect(sshd, known_hosts=entry(sshd, other), host_key=public(sshd.host_key))
    with pytest.raises(ChangedHostKeyError, match="pinned"):
        await connect(sshd, host_key=fingerprint(other), host_key_policy="insecure")
    (home / ".ssh").mkdir()
    (home / ".ssh/known_hosts").write_text(f"@revoked {entry(sshd)}")
    with pytest.raises(RevokedHostKeyError):
        await connect(sshd, host_key=fingerprint(sshd.host_key))


async def test_any_of_a_hosts_keys_can_be_pinned_and_first_contact_records_plain_ed25519(
    make_sshd, connect, home, other
):
    ecdsa = make_key(home / "ecdsa", "ecdsa")
    server = make_sshd(f"HostKey {ecdsa}", f"HostCertificate {certify(ecdsa, other, '-h')}")
    assert await connect(server, host_key=fingerprint(ecdsa))
    assert await connect(server, known_hosts=home / "hosts", host_key_policy="accept-new")
    assert (home / "hosts").read_text() == entry(server)


@pytest.mark.parametrize("hashed", ["yes", "no"])
async def test_accept_new_appends_a_line_that_openssh_reads(sshd, connect, home, hashed, monkeypatch):
    monkeypatch.chdir(home)
    (home / "hosts").write_text("# no last newline")
    options = [f"HashKnownHosts={hashed}", "StrictHostKeyChecking=no", "UserKnownHostsFile=hosts"]
    for _ in range(2):
        assert await connect(sshd, known_hosts=None, ssh_option=options)
    assert public(sshd.host_key) in keygen("-F", f"[127.0.0.1]:{sshd.port}", "-f", home / "hosts")
    comment, line = (home / "hosts").read_text().splitlines()
    assert (comment, line.startswith("|1|")) == ("# no last newline", hashed == "yes")


async def test_a_key_that_the_host_cannot_prove_is_not_recorded(make_quiz, connect, home):
    (pair,) = asyncssh.load_keypairs([asyncssh.generate_private_key("ssh-ed25519")])
    pair.public_data = asyncssh.generate_private_key("ssh-ed25519").public_data
    quiz = make_quiz("secret", host_key=pair)
    with pytest.raises(HostKeyError, match="could not prove"):
        async with tunnelkit.open(quiz.address, ssh_config="none", host_key_policy="accept-new", password="secret"):
            pass
    assert not (home / ".ssh/known_hosts").exists() and not quiz.heard


async def test_a_revocation_holds_however_many_hosts_it_lists(sshd, connect, home):
    hosts = ",".join(f"host{number}.example" for number in range(10_000))
    (home / "hosts").write_text(f"{entry(sshd)}@revoked {hosts},{entry(sshd)}")
    with pytest.raises(RevokedHostKeyError, match="hosts:2"):
        await connect(sshd, known_hosts=home / "hosts")


def test_many_processes_record_each_host_once(home, other):
    script = f"""
import os
from tunnelkit.ssh.trust import known_hosts
key = known_hosts.public_key({public(other).encode()!r})
for _ in range(3):
    os.fork()
for number in range(25):
    known_hosts.append({str(home / "new/hosts")!r}, f"host{{number}}", key, False)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)  # the pipes outlast every fork
    lines = (home / "new/hosts").read_text().splitlines()
    assert sorted(lines) == sorted(f"host{number} {public(other)}" for number in range(25))


async def test_another_key_recorded_meanwhile_stops_the_login(make_quiz, connect, home, other, monkeypatch):
    quiz, append = make_quiz("secret"), known_hosts.append

    def lose_the_race(*arguments):
        (home / "hosts").write_text(entry(quiz, other))
        return append(*arguments)

    monkeypatch.setattr(known_hosts, "append", lose_the_race)
    with pytest.raises(ChangedHostKeyError):
        await connect(quiz, host_key=None, known_hosts=home / "hosts", host_key_policy="accept-new", password="secret")
    assert quiz.heard == []


async def test_a_key_that_cannot_be_written_is_held_for_the_process(make_sshd, connect, other, caplog):
    server, settings = make_sshd(), {"known_hosts": other / "hosts", "host_key_policy": "accept-new"}
    assert await connect(server, **settings)
    assert "for this process only" in caplog.text
    with pytest.raises(UnknownHostKeyError):  # it is no reason for a stricter tunnel to trust
        await connect(server, **settings | {"host_key_policy": "strict"})
    server.host_key = other
    server.restart()
    with pytest.raises(ChangedHostKeyError):
        await connect(server, **settings)


@pytest.mark.parametrize("file", [os.devnull, "a bare name"])
async def test_a_reconnect_never_takes_another_key_as_new(make_sshd, other, file):
    server = make_sshd()
    settings = server.settings | {"host_key_policy": "accept-new"} | ({"known_hosts": file} if "/" in file else {})
    async with tunnelkit.open(server.address, **settings) as tunnel:
        server.host_key = other
        server.restart()
        with pytest.raises(ChangedHostKeyError):
            await tunnel.wait()
        assert tunnel.status().state == "failed"


@pytest.mark.parametrize("file", [os.devnull, "none", "known_hosts"])
async def test_with_the_check_off_a_rebuilt_gateway_is_refused_only_if_a_file_has_its_key(
    make_sshd, other, home, caplog, file
):
    server, is_kept = make_sshd(), file == "known_hosts"
    options = ["StrictHostKeyChecking=no", f"UserKnownHostsFile={home / file if is_kept else file}"]
    async with tunnelkit.open(server.address, key=str(server.key), ssh_config="none", ssh_option=options) as tunnel:
        server.host_key = other
        server.restart()
        await eventually(lambda: tunnel.status().reconnects or tunnel.status().state == "failed")
        assert tunnel.status().state == ("failed" if is_kept else "up")
    assert ("It is accepted, as StrictHostKeyChecking is off" in caplog.text) != is_kept


@pytest.mark.parametrize("answer", ["yes", "fingerprint", "no", "", None])
async def test_ask_records_only_what_a_person_confirms(sshd, connect, home, answer):
    prompts = []

    def on_prompt(prompt):
        prompts.append(prompt)
        return fingerprint(sshd.host_key) if answer == "fingerprint" else answer

    if answer in ("yes", "fingerprint"):
        assert await connect(sshd, known_hosts=home / "hosts", on_prompt=on_prompt)
        assert (home / "hosts").read_text() == entry(sshd)
    else:
        with pytest.raises(UnknownHostKeyError):
            await connect(sshd, known_hosts=home / "hosts", on_prompt=on_prompt)
        assert not (home / "hosts").exists()
    assert [(p.kind, fingerprint(sshd.host_key) in p.text) for p in prompts] == [("host_key", True)]


@pytest.mark.parametrize("option", ["BatchMode=yes", "StrictHostKeyChecking=yes"])
async def test_strict_and_batch_mode_ask_nobody(sshd, connect, option):
    with pytest.raises(UnknownHostKeyError):
        await connect(sshd, known_hosts=None, ssh_option=option, on_prompt=lambda prompt: "yes")


async def test_a_rekey_keeps_the_link(sshd, home):
    settings = {"known_hosts": home / "hosts", "host_key_policy": "accept-new", "ssh_option": "RekeyLimit=64K"}
    async with tunnelkit.open(sshd.address, **sshd.settings | settings) as tunnel:
        assert (await tunnel.remote("cat", input=bytes(500_000))).stdout == bytes(500_000)
    assert (home / "hosts").read_text() == entry(sshd)


async def test_files_given_as_pipes_outlast_a_reconnect(sshd, link, stack):
    def pipe(path):
        reader, writer = os.pipe()
        stack.callback(os.close, reader)
        os.write(writer, path.read_bytes())
        os.close(writer)
        return f"/dev/fd/{reader}"

    up = asyncio.Queue()
    settings = sshd.settings | {"key": pipe(sshd.key), "known_hosts": pipe(sshd.known_hosts)}
    async with tunnelkit.open(link.address, on_event=up.put_nowait, **settings) as tunnel:
        link.cut()
        while (await up.get()).kind != "reconnecting":
            pass
        assert (await tunnel.remote("true")).exit_status == 0


async def test_a_hundred_thousand_hashed_lines(sshd, connect, home, other):
    noise, key = random.Random(1), public(other).encode()
    names = (b"|".join(base64.b64encode(noise.randbytes(20)) for _ in range(2)) for _ in range(100_000))
    (home / "hosts").write_bytes(b"".join(b"|1|%s %s\n" % (name, key) for name in names) + entry(sshd).encode())
    assert await connect(sshd, known_hosts=home / "hosts", connect_timeout=100)
