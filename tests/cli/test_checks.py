"""`tunnelkit trust` and `tunnelkit doctor`."""

import json
import re
import shlex

import pytest

from tests.lab.command import tunnelkit
from tests.lab.keys import fingerprint
from tests.lab.programs import ROOT
from tests.lab.sshd import make_key, public
from tests.lab.waiting import free_port
from tunnelkit.config.sources import make_plan
from tunnelkit.doctor.hops import Doctor


def test_the_command_in_the_error_trusts_each_hop_in_turn(sshd, make_sshd, home):
    gateway = make_sshd()
    flags = ["-J", sshd.address, "-i", sshd.key, "-i", gateway.key, "--known-hosts", home / "my hosts", "-F", "none"]
    for server in (sshd, gateway):
        refused = tunnelkit("open", gateway.address, "127.0.0.1:9", *flags)
        assert refused.returncode == 11
        done = tunnelkit(*shlex.split(refused.stderr.splitlines()[-1])[1:])
        assert (done.returncode, done.stderr) == (0, "")
        assert f"{fingerprint(server.host_key)}: recorded" in done.stdout
    assert len((home / "my hosts").read_text().splitlines()) == 2
    assert gateway.count("publickey") == 0 and gateway.count("authenticating user") == 0


def test_trust_records_once_and_never_a_wrong_or_changed_key(sshd, home):
    def trust(*flags):
        return tunnelkit("trust", sshd.address, "-F", "none", *flags)

    file, other = home / ".ssh/known_hosts", make_key(home / "other")
    assert trust("--host-key", fingerprint(other)).returncode == 11
    assert not file.exists()
    assert "Nobody has compared" in trust().stderr
    assert json.loads(trust("--json").stdout) == {
        "host": f"[127.0.0.1]:{sshd.port}",
        "type": "ssh-ed25519",
        "fingerprint": fingerprint(sshd.host_key),
        "file": str(file),
        "recorded": False,
    }
    file.write_text(stale := f"[127.0.0.1]:{sshd.port} {public(other)}\n")
    assert trust("--host-key", fingerprint(sshd.host_key)).returncode == 11
    assert file.read_text() == stale


def test_doctor_prints_what_the_docs_show(sshd, echo, home):
    (home / "config").write_text(
        f"Host jumpbox\n HostName 127.0.0.1\n Port {sshd.port}\n IdentityFile {sshd.key}\n"
        f" UserKnownHostsFile {sshd.known_hosts}\n"
    )
    shown = re.search(r"\$ tunnelkit (doctor.*?)\n(.*?)```", (ROOT / "docs/login.md").read_text(), re.DOTALL)
    done = tunnelkit(*shown[1].replace("db:5432", echo.address).split(), env={"TUNNELKIT_SSH_CONFIG": f"{home}/config"})
    steps = re.compile(r"^  ok +(\w+(?: key)?) +\d+ ms", re.MULTILINE)
    assert (done.returncode, steps.findall(done.stdout)) == (0, steps.findall(shown[2]))
    assert re.search(rf"port +{sshd.port} +\({home}/config:3\)", done.stdout)
    assert "(TUNNELKIT_SSH_CONFIG)" in done.stdout


def test_doctor_exits_with_the_code_of_the_first_failure(sshd):
    done = tunnelkit("doctor", sshd.address, f"127.0.0.1:{free_port()}", *sshd.flags, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["steps"][-1]["step"]) == (14, False, "target")


async def examine(server, *targets, gateway=None, **settings):
    steps = []
    await Doctor(
        make_plan(gateway or server.address, targets, server.settings | settings), steps.append, None
    ).examine()
    return steps


async def test_doctor_walks_hop_by_hop(sshd, link, echo):
    steps = await examine(sshd, echo.address, jump=link.address)
    assert all(step.ok for step in steps)
    assert [step.step for step in steps if step.hop.startswith("jump")] == ["config", "dns", "tcp", "host key", "login"]
    assert [step.step for step in steps[-6:]] == ["tcp", "host key", "login", "listen", "forwarding", "target"]


@pytest.mark.parametrize(
    ("step", "fix", "settings"),
    [
        ("config", "Did you mean", {"ssh_option": "Prot=22"}),
        ("config", "insecure", {"forward_agent": True, "host_key_policy": "insecure"}),
        ("dns", "Check the spelling", {"ssh_option": "AddressFamily=inet6"}),
        ("tcp", "sshd runs there", {"gateway": "127.0.0.1"}),
        ("host key", "--host-key SHA256:", {"known_hosts": ""}),
        ("login", "Check the path", {"key": "/nonexistent"}),
        ("login", "authorized_keys", {"user": "no-such-user"}),
    ],
)
async def test_doctor_names_the_step_that_fails_and_its_fix(sshd, step, fix, settings):
    *passed, failed = await examine(sshd, **settings, **{"port": free_port()} if step == "tcp" else {})
    assert all(earlier.ok for earlier in passed)
    assert (failed.step, failed.ok) == (step, False) and fix in failed.detail


async def test_doctor_tells_prohibited_forwarding_from_a_port_in_use(make_sshd, echo):
    server = make_sshd("AllowTcpForwarding no")
    assert [(s.step, s.ok) for s in await examine(server, echo.address)][-1] == ("forwarding", False)
    assert [(s.step, s.ok) for s in await examine(server, f"{echo.port}:{echo.address}")][-2] == ("listen", False)
