import json
import re
from types import SimpleNamespace

import pytest

from tests.lab import manual
from tests.lab.command import tunnelkit
from tests.lab.fleet import FIRST, install_fleetctl
from tests.lab.sshd import public
from tunnelkit_cli.fleet import settings as fleet_settings

WWW = "[Service]\nExecStart=/bin/www\n"


@pytest.fixture
def run(sshd, fleet_socket, home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("FLEETCTL_ENDPOINT", f"unix://{fleet_socket.address}")
    monkeypatch.setenv("TUNNELKIT_KEY", str(sshd.key))
    monkeypatch.setenv("TUNNELKIT_SSH_CONFIG", "none")

    def run(*words, status=0, way=("--tunnel", sshd.address, "--known-hosts", sshd.known_hosts)):
        done = manual.in_process("fleet", *way, *words)
        assert done.returncode == status, done
        return done.stderr if status else done.stdout

    return run


def test_the_manuals_examples_run(sshd, fleet_socket, home, monkeypatch):
    manual.name_jumpbox(sshd, home, monkeypatch)
    monkeypatch.setenv("FLEETCTL_ENDPOINT", fleet_socket.address)
    (home / "www.service").write_text(manual.blocks("fleet.md", "ini")[0])
    machines, planned, *rest = manual.run_commands(manual.blocks("fleet.md", "sh")[0], monkeypatch)
    assert machines.splitlines()[1].split() == [FIRST, "192.0.2.1", "region=lab"]
    assert planned.endswith("+MachineMetadata=region=lab\nwww.service would be created (launched)\n")
    assert [output.split()[-2:] for output in rest] == [
        ["created", "(launched)"],
        ["active", "running"],
        ["updated", "(loaded)"],
        ["www.service", "destroyed"],
    ]
    assert len(manual.run_python(manual.blocks("fleet.md", "python")[0])) == 2


def test_one_refused_file_keeps_all_from_being_applied(run, fake, home):
    fake.add("old.service", WWW, "launched")
    (home / "new.service").write_text(WWW.replace("\n", "\r\n"), "utf-16")
    (home / "old.service").write_text(WWW + "User=www\n")
    (home / "bad.service").write_bytes(b"[Service]\nA=\xe9\n")
    (home / "notes.txt").write_text(WWW)
    assert "+User=www" in run("apply", "new.service", "old.service", status=15)
    assert "takes --replace" in run("apply", "new.service", "old.service", "--dry-run")
    for words, message in [
        (["bad.service"], "Line 2 of 'bad.service' is not UTF-8"),
        (["notes.txt"], "Bad unit name"),
        (["./new.service"], "also called"),
        (["--state", "running"], "Bad state"),
        (["--wait", "soon"], "--wait"),
    ]:
        assert message in run("apply", "new.service", *words, status=2)
    assert fake.writes == []
    applied = json.loads(run("apply", "new.service", "old.service", "--replace", "--json"))
    assert [each["action"] for each in applied] == ["created", "replaced"]
    assert run("cat", "new") == WWW


def test_a_trailing_comment_is_kept_with_a_warning_and_any_locale_can_print_it(run, sshd, home):
    (home / "www.service").write_text(WWW + "User=é # web\nExecStop=/bin/echo 'a # b'\n", "utf-8")
    way = ["--tunnel", sshd.address, "--known-hosts", sshd.known_hosts]
    done = tunnelkit("fleet", *way, "apply", "www.service", "--dry-run", env={"PYTHONIOENCODING": "ascii"})
    assert "+User=\\xe9 # web" in done.stdout
    assert done.stderr.count("no trailing comments") == 1


def test_start_makes_instances_and_stop_loads_nothing(run, fake):
    fake.add("www@.service", WWW)
    fake.add("idle.service", WWW)
    assert "no unit typo.service" in run("start", "idle", "typo", status=15)
    assert "template" in run("start", "idle", "www@", status=2)
    assert run("stop", "idle") == "idle.service unchanged (inactive)\n"
    assert fake.writes == []
    assert run("start", "idle", "www@1").splitlines() == [
        "idle.service updated (launched)",
        "www@1.service created (launched)",
    ]
    assert run("units").splitlines()[2].split() == ["www@.service", "inactive", "inactive", "-"]
    assert json.loads(run("units", "--json"))[2]["options"] == [
        {"section": "Service", "name": "ExecStart", "value": "/bin/www"}
    ]
    fake.prompt = False
    assert "is not" in run("stop", "idle", "--wait", "0.1", status=15)


def test_start_takes_a_missing_unit_from_where_fleetctl_does(run, fake, home, caplog):
    def unit(origin):
        return f"[Unit]\nDescription={origin}\n"

    (home / "units").mkdir()
    for name in ("m", "old", "a@", "a@own", "units/b@", "units/n"):
        (home / f"{name}.service").write_text(unit(name))
    (home / "bad.service").write_text("Description=no section\n")
    fake.add("old.service", unit("fleet"))
    fake.add("a@.service", unit("fleet"))
    assert "'bad.service': Line 1" in run("start", "m.service", "bad", status=2)
    assert "no unit b@1.service" in run("start", "m.service", "b@1", status=15)
    assert fake.writes == []

    assert run("start", "m.service", "old", "a@1", "a@own", "units/b@1", "units/n").count("created (launched)") == 5
    origins = {"m": "m", "old": "fleet", "a@1": "fleet", "a@own": "a@own", "b@1": "units/b@", "n": "units/n"}
    launched = {name: each["text"] for name, each in fake.units.items() if each["desired"] == "launched"}
    assert launched == {f"{name}.service": unit(origin) for name, origin in origins.items()}
    assert re.findall(r"(\S+) in fleet differs", caplog.text) == ["old.service", "a@.service"]


def test_falling_back_to_fd_forward_is_silent(make_sshd, fleet_socket, home, monkeypatch):
    install_fleetctl(home)
    server = make_sshd("AllowStreamLocalForwarding no", f"SetEnv HOME={home} PATH={home}")
    manual.name_jumpbox(server, home, monkeypatch)
    monkeypatch.setenv("FLEETCTL_ENDPOINT", fleet_socket.address)
    done = manual.in_process("fleet", "--tunnel", "jumpbox", "machines")
    assert (done.returncode, done.stderr, FIRST in done.stdout) == (0, "", True)


def test_the_user_is_core_unless_something_names_another(run, sshd, monkeypatch):
    way = ("--tunnel", f"127.0.0.1:{sshd.port}", "--known-hosts", sshd.known_hosts)
    assert "core" in run("machines", way=way, status=12)
    assert run("machines", "-o", f"User={sshd.user}", way=way)
    monkeypatch.setenv("FLEETCTL_SSH_USERNAME", "nobody-here")
    assert "nobody-here" in run("machines", way=way, status=12)
    assert run("machines", "--ssh-username", sshd.user, "--ssh-timeout", "30.0", way=way) == run("machines")
    monkeypatch.setenv("FLEETCTL_SSH_TIMEOUT", "soon")
    assert "FLEETCTL_SSH_TIMEOUT" in run("machines", status=2)
    assert "--tunnel" in run("machines", way=(), status=2)


def test_the_host_keys_that_fleetctl_recorded_by_address_are_used(run, sshd, home, monkeypatch):
    way = ("--tunnel", f"{sshd.user}@localhost:{sshd.port}")
    file = home / ".fleetctl/known_hosts"
    monkeypatch.setenv("FLEETCTL_STRICT_HOST_KEY_CHECKING", "")
    assert "unknown" in run("--strict-host-key-checking", "machines", way=way, status=11)
    assert run("--strict-host-key-checking=false", "machines", way=way)

    file.parent.mkdir()
    file.write_text(f"192.0.2.9 {public(sshd.key)}\n[127.0.0.1]:{sshd.port} {public(sshd.host_key)}\n")
    assert run("machines", way=way)
    assert "unknown" in run("machines", "--known-hosts-file", home / "other", way=way, status=11)
    file.rename(home / "other")
    assert run("machines", "--known-hosts-file", home / "other", way=way)

    file.write_text(f"\n[127.0.0.1]:{sshd.port} {public(sshd.key)}\n")
    refusal = run("machines", way=way, status=11)
    assert "has changed" in refusal and f"{file}:2" in refusal


def test_fleetctls_spelling_of_an_ipv6_host_on_port_22():
    config = SimpleNamespace(hostname="2001:db8::1", port=22, host_key_alias=None, proxy_jump=(), proxy_command=None)
    text = "[2001:db8::2] ssh-rsa AAAAother\n[2001:db8::1] ssh-rsa AAAAkey\n*,![2001:db8::1] ssh-rsa AAAAnot\n"
    assert fleet_settings.lines_for(SimpleNamespace(config=config), text) == {2: "2001:db8::1 ssh-rsa AAAAkey"}
