"""Agent forwarding, seen from commands on the gateway."""

import asyncio
import os
import tempfile

import pytest

import tunnelkit
from tests.lab.keys import certify, fingerprint
from tests.lab.programs import need_newest_openssh
from tests.lab.sshd import make_key, public
from tests.lab.waiting import eventually
from tunnelkit import AuthError, SettingsError


@pytest.fixture
def keys(home):
    return make_key(home / "one"), make_key(home / "two")


@pytest.fixture
def agent(make_agent, keys):
    return make_agent(*keys)


def forwarding(server, gateway=None, **settings):
    return tunnelkit.open(gateway or server.address, **server.settings | {"forward_agent": True} | settings)


async def sees(tunnel, key):
    return fingerprint(key).encode() in (await tunnel.remote("ssh-add -l")).stdout


async def test_50_sequential_and_20_parallel_commands_on_one_link_see_the_agent(sshd, link, agent):
    async with forwarding(sshd, link.address) as tunnel:
        results = [await tunnel.remote("ssh-add -l") for _ in range(50)]
        results += await asyncio.gather(*(tunnel.remote("ssh-add -l") for _ in range(20)))
    assert [result.stdout.decode() for result in results] == [agent.add("-l")] * 70
    assert link.accepted == 1


async def test_the_agent_is_there_after_a_reconnect_and_its_socket_goes_with_the_tunnel(
    sshd, link, agent, keys, home, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    async with forwarding(sshd, link.address) as tunnel:
        link.cut()
        await eventually(lambda: tunnel.status().reconnects)
        assert await sees(tunnel, keys[0])
        assert [folder.stat().st_mode & 0o777 for folder in home.glob("tunnelkit-*")] == [0o700]
    assert not list(home.glob("tunnelkit-*"))


@pytest.mark.parametrize(
    ("asked", "option", "seen"), [(None, "no", False), (None, "yes", True), (False, "yes", False), (True, "no", True)]
)
async def test_it_is_off_unless_asked_for(sshd, agent, keys, asked, option, seen):
    async with forwarding(sshd, forward_agent=asked, ssh_option=f"ForwardAgent={option}") as tunnel:
        assert await sees(tunnel, keys[0]) == seen


async def test_it_is_refused_under_insecure(sshd, agent, keys, caplog):
    with pytest.raises(SettingsError, match="insecure"):
        async with forwarding(sshd, host_key_policy="insecure"):
            pass
    async with forwarding(sshd, host_key_policy="insecure", forward_agent=None, ssh_option="ForwardAgent=yes") as t:
        assert not await sees(t, keys[0])
    assert "not forwarded" in caplog.text


async def test_a_server_that_denies_it_breaks_nothing(make_sshd, agent):
    async with forwarding(make_sshd("AllowAgentForwarding no")) as tunnel:
        for _ in range(2):
            assert (await tunnel.remote("echo ${SSH_AUTH_SOCK:-none}")).stdout == b"none\n"


@pytest.mark.parametrize(("path", "warning"), [("", "no agent to forward"), ("/nonexistent", "does not answer")])
async def test_a_missing_agent_is_a_warning(sshd, keys, monkeypatch, caplog, path, warning):
    monkeypatch.setenv("SSH_AUTH_SOCK", path)
    async with forwarding(sshd) as tunnel:
        assert not await sees(tunnel, keys[0])
    assert warning in caplog.text


async def test_the_gateway_cannot_add_remove_or_lock(sshd, agent, keys):
    before = agent.add("-l")
    askpass = keys[0].with_name("askpass")
    lock = f"SSH_ASKPASS={askpass} SSH_ASKPASS_REQUIRE=force ssh-add -x"
    askpass.write_text("#!/bin/sh\necho pw\n")
    askpass.chmod(0o700)
    async with forwarding(sshd) as tunnel:
        for command in (f"ssh-add {sshd.key}", f"ssh-add -d {keys[0]}", "ssh-add -D", lock):
            done = await tunnel.remote(command)
            assert done.exit_status == 1 and (b"refused" in done.stderr or b"Failed to" in done.stderr)
    assert agent.add("-l") == before


@pytest.mark.parametrize("spelling", [fingerprint, str, "{}.pub".format, public])
async def test_only_chosen_keys_list_and_sign_and_each_signature_is_an_event(sshd, make_agent, keys, spelling):
    (one, two), events = keys, []
    certificate = certify(one, two)
    make_agent(one, two)
    async with forwarding(sshd, forward_agent_keys=[spelling(one)], on_event=events.append) as tunnel:
        listed = (await tunnel.remote("ssh-add -l")).stdout.decode()
        assert (listed.count(fingerprint(one)), listed.count("\n")) == (2, 2)
        for file, status in ((f"{one}.pub", 0), (certificate, 0), (f"{two}.pub", 1)):
            assert (await tunnel.remote(["ssh-add", "-T", file])).exit_status == status
    assert [fingerprint(one) in event.message for event in events if event.kind == "agent_sign"] == [True, True]


async def test_a_key_to_forward_that_is_not_one_is_an_error(sshd, agent):
    with pytest.raises(SettingsError, match="forward_agent_keys"):
        async with forwarding(sshd, forward_agent_keys=os.devnull):
            pass


@pytest.mark.parametrize("may_go_on", [True, False])
async def test_a_keys_destination_constraints_hold_when_it_is_forwarded(sshd, make_agent, may_go_on):
    onward_rule = ["-h", "127.0.0.1>127.0.0.1"] if may_go_on else []
    make_agent().add("-H", sshd.known_hosts, "-h", "127.0.0.1", *onward_rule, sshd.key)
    ssh = [need_newest_openssh("ssh"), "-F", "none", "-oBatchMode=yes", f"-oUserKnownHostsFile={sshd.known_hosts}"]
    ssh += ["-oIdentitiesOnly=yes", "-i", f"{sshd.key}.pub", f"ssh://{sshd.address}"]
    control = await asyncio.create_subprocess_exec(*ssh, "-A", *ssh, "true", stdin=asyncio.subprocess.DEVNULL)
    assert (await control.wait() == 0) == may_go_on
    async with tunnelkit.open(sshd.address, forward_agent=True, **sshd.settings | {"key": None}) as tunnel:
        assert ((await tunnel.remote([*ssh, "true"])).exit_status == 0) == may_go_on


async def test_a_key_that_is_limited_to_another_host_is_not_used(sshd, make_agent, connect, home):
    (home / "hosts").write_text(f"other {public(make_key(home / 'other'))}\n")
    make_agent().add("-H", home / "hosts", "-h", "other", sshd.key)
    with pytest.raises(AuthError):
        await connect(sshd, key=None)
