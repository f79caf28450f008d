"""Whose tunnel a name means, and the verbs of a project."""

import contextlib
import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

import tunnelkit as library
from tests.lab.command import TUNNELKIT, Running, tunnelkit
from tests.lab.consul import Agent
from tests.lab.keyboard import Keyboard
from tests.lab.programs import need
from tests.lab.sshd import make_key
from tests.lab.target import deaf, dial, exchange, is_listening
from tests.lab.waiting import PATIENCE, free_port, until
from tunnelkit.forward import binding


def says(text):
    async def greet(reader, writer):
        writer.write(text.encode())
        await reader.read()

    return greet


def started(done):
    assert done.returncode == 0, done
    return json.loads(done.stdout)


def port_of(status):
    return status["forwards"][0]["port"]


@pytest.fixture
def projects(write_file, make_target, home):
    """Two folders, each with an entry `staging` whose `db` says the folder's name."""
    for name in "ab":
        write_file(staging={"targets": [f"db={make_target(says(name)).address}"]})
        (home / name).mkdir()
        (home / "tunnelkit.toml").rename(home / name / "tunnelkit.toml")
    return home / "a", home / "b"


def test_two_projects_run_staging_side_by_side_all_day(projects, echo, stack, home):
    def output(project, *arguments):
        done = tunnelkit(*arguments, cwd=project)
        assert done.returncode == 0 and "warning" not in done.stderr, done
        return done.stdout

    a, b = projects
    ours, theirs = (json.loads(output(project, "up", "-d", "--json")) for project in projects)
    client = stack.enter_context(dial(port_of(theirs)))
    assert (exchange(port_of(ours)), client.recv(1)) == (b"a", b"b")
    files = [str(project / "tunnelkit.toml") for project in projects]
    assert sorted(line.split()[-1] for line in output(home, "ls").splitlines()[1:]) == files

    output(a, "wait", "staging")
    assert [each["file"] for each in json.loads(output(a, "status", "--json"))] == files[:1]
    assert output(a, "run", "@staging", "--", "echo", "{db.port}") == f"{port_of(ours)}\n"
    assert f"export TUNNEL_DB_PORT={port_of(ours)}\n" in output(a, "env", "staging")
    with library.attach("staging", file=files[0]) as tunnel:
        assert (tunnel.port, tunnel.environ) == (port_of(ours), json.loads(output(a, "env", "staging", "--json")))
    output(a, "add", "staging", f"cache={echo.address}", f"queue={echo.address}")
    output(b, "remove", "staging", "cache", "-f", files[0])
    assert output(a, "reload") == "staging: removed queue\nstaging: kept db\n"
    again = json.loads(output(a, "restart", "staging", "--json"))
    assert (port_of(again), again["pid"] != ours["pid"], exchange(port_of(again))) == (port_of(ours), True, b"a")
    assert json.loads(output(a, "down", "--json")) == ["staging"]
    assert "Reloaded" in output(a, "logs", "staging") and "Reloaded" not in output(b, "logs", "staging")

    after = json.loads(output(b, "status", "staging", "--json"))
    assert (after["pid"], after["connections"], after["connections_total"]) == (theirs["pid"], 1, 1)
    assert (len(after["forwards"]), is_listening(port_of(ours))) == (1, False)


def test_a_port_that_one_project_remembers_is_never_given_to_another(projects, cli, monkeypatch):
    def port(project):
        return int(cli("run", "@staging", "-f", project / "tunnelkit.toml", "--", "echo", "{db.port}").stdout)

    def tcp_socket(host, port):
        return real(host, offers.pop() if offers and not port else port)

    saved = port(projects[0])
    real, offers = binding.tcp_socket, [saved]  # It is as if the kernel offered that very port first.
    monkeypatch.setattr(binding, "tcp_socket", tcp_socket)
    assert (port(projects[1]) != saved, offers) == (True, [])


def test_with_no_file_a_name_means_the_one_project_that_runs_it(projects, cli, sshd, echo):
    files = [str(project / "tunnelkit.toml") for project in projects]
    cli("up", "-d", "-f", files[0])
    done = cli("status", "staging", "--json")
    assert (started(done)["file"], files[0] in done.stderr) == (files[0], True)
    cli("up", "-d", "-f", files[1])
    done = cli("close", "staging")
    assert (done.returncode, [file in done.stderr for file in files]) == (2, [True, True])
    cli("open", sshd.address, echo.address, *sshd.flags, "-d", "--name", "staging")
    done = cli("status", "staging", "--json")
    assert (started(done)["file"], done.stderr) == (None, "")


@pytest.mark.parametrize("marks", [[], [".git", "sub/.git"]], ids=["no repository", "submodule"])
def test_below_one_project_a_name_never_means_anothers(projects, cli, monkeypatch, marks):
    files = [str(project / "tunnelkit.toml") for project in projects]
    cli("up", "-d", "-f", files[0])
    Path(files[1]).write_text("[not parsed")
    for project in projects:
        for folder in ("sub", *marks):
            (project / folder).mkdir()
    monkeypatch.chdir(projects[1] / "sub")
    done = cli("run", "-q", "@staging", "--", "echo", "ran")
    assert (done.returncode, done.stdout, [f"-f {file}" in done.stderr for file in files]) == (125, "", [True, True])
    with pytest.raises(library.SettingsError, match="below one project"), library.attach("staging"):
        pass
    monkeypatch.chdir(projects[0] / "sub")
    assert cli("run", "@staging", "--", "echo", "ran").stdout == "ran\n"


def test_the_file_may_be_a_pipe(write_file, echo, home):
    write_file(db={"targets": [echo.address]})
    text = (home / "tunnelkit.toml").read_text() + "[tunnels.db.env]\nWORD = 'piped'"
    done = tunnelkit("run", "-f", "/dev/stdin", "@db", "--", "printenv", "WORD", input=text)
    assert (done.stdout, done.stderr) == ("piped\n", "")


def test_sigterm_ends_the_wait_for_a_pipe(home):
    def writing_end():
        with contextlib.suppress(OSError):  # It can be opened only once the command has opened the other end.
            return os.open(home / "fifo", os.O_WRONLY | os.O_NONBLOCK)

    os.mkfifo(home / "fifo")
    with Running("run", "-f", "fifo", "@db", "--", "true") as run, open(until(writing_end), "wb"):
        run.terminate()
        assert run.wait(PATIENCE) == -signal.SIGTERM


@pytest.mark.parametrize("change", ["moved", "moved and linked", "repointed", "own"])
def test_a_down_that_closes_nothing_says_how_to_close_what_may_have_been_meant(projects, cli, home, sshd, echo, change):
    a, b = projects
    link = home / "tunnelkit.toml"
    if change == "own":
        port = port_of(
            started(cli("open", sshd.address, echo.address, *sshd.flags, "-d", "--json", "--name", "staging"))
        )
    else:
        port = port_of(started(cli("up", "-d", "--json", "-f", a / "tunnelkit.toml")))
    if change.startswith("moved"):
        a.rename(home / "c")
        (b / "tunnelkit.toml").write_text("[tunnels.other]")
    if change == "moved and linked":
        a.symlink_to(home / "c")
    link.symlink_to(b / "tunnelkit.toml")
    done = cli("down", "--json")
    assert (started(done), f"Nothing of {b}/tunnelkit.toml was running" in done.stderr) == ([], True)
    assert (is_listening(port), "is gone" in done.stderr) == (True, change.startswith("moved"))
    advice = shlex.split(done.stderr.split("`")[1])
    assert (cli(*advice[1:]).returncode, is_listening(port)) == (0, False)


def test_reload_after_a_rename_does_not_say_that_nothing_runs(write_file, echo, cli):
    write_file(db={"targets": [echo.address]})
    cli("up", "-d")
    write_file(renamed={"targets": [echo.address]})
    said = cli("reload").stderr
    assert "db is no longer in the file" in said and "No entry that tunnelkit.toml has now is running" in said
    assert "no longer" not in cli("reload", "-q").stderr


def test_a_project_is_the_same_through_a_link(projects, cli, home):
    (home / "link").symlink_to(projects[0])
    pids = {started(cli("up", "-d", "--json", "-f", f"{folder}/tunnelkit.toml"))["pid"] for folder in ("a", "link")}
    assert len(pids) == 1


def test_nothing_else_starts_under_the_name_of_an_entry(write_file, link, sshd, cli):
    write_file(staging={})
    for verb, more in (("open", ["-d"]), ("open", []), ("run", ["--", "true"])):
        done = cli(verb, link.address, "a:1", *sshd.flags, "--name", "staging", *more)
        assert done.returncode and "another name" in done.stderr
    assert link.accepted == 0


def test_a_broken_file_still_lets_its_tunnels_be_seen_and_closed(write_file, sshd, echo, cli, home):
    cli("open", sshd.address, echo.address, *sshd.flags, "-d", "--name", "mine")
    write_file(db={"targets": [echo.address]}, web={"targets": [echo.address]})
    cli("up", "-d")
    (home / "tunnelkit.toml").write_text("[tunnels.db")
    for arguments in (["status", "mine"], ["run", "@mine", "--", "true"], ["env", "db"], ["restart", "db"]):
        assert "not valid TOML" in cli(*arguments).stderr
    assert [cli(verb, "db").returncode for verb in ("status", "logs", "close")] == [0, 0, 0]
    assert started(cli("down", "--json")) == ["web"]
    assert [each["name"] for each in started(cli("ls", "--json"))] == ["mine"]


def test_a_bare_up_leaves_out_what_does_not_autostart(write_file, echo, cli):
    write_file(db={"targets": [echo.address]}, prod={"targets": [echo.address], "autostart": False})
    assert started(cli("up", "-d", "--json"))["name"] == "db"
    assert "Not running: prod" in cli("status").stderr
    assert started(cli("close", "prod", "--json")) == []
    assert started(cli("up", "prod", "-d", "--json"))["name"] == "prod"
    assert started(cli("down", "--json")) == ["db", "prod"]


@pytest.mark.parametrize("name", [["--name", "mine"], []])
def test_restart_keeps_the_settings_and_ports_of_a_tunnel_of_ones_own(sshd, echo, cli, name):
    first = started(cli("open", sshd.address, echo.address, *sshd.flags, "--bind", "127.0.0.2", "-d", "--json", *name))
    again = started(cli("restart", first["name"], "--json"))
    assert (again["name"], again["forwards"], again["pid"] != first["pid"]) == (first["name"], first["forwards"], True)
    assert exchange(again["forwards"][0]["address"]) == b"ping"


def test_restart_keeps_what_add_and_remove_did_to_a_tunnel_of_ones_own(sshd, echo, make_target, cli):
    words = ["open", sshd.address, "db=a:1", "gone=a:2", *sshd.flags, "-d", "--json"]
    name = started(cli(*words))["name"]
    cli("remove", name, "db", "gone")
    before = started(cli("add", name, f"db={make_target(says('new')).address}", echo.address, "-D", "0", "--json"))
    for _ in range(2):
        after = started(cli("restart", name, "-q", "--json"))
        assert (after["name"], after["forwards"]) == (name, before["forwards"])
    assert (exchange(port_of(after)), started(cli(*words))["pid"]) == (b"new", after["pid"])


def test_a_restart_that_cannot_log_in_leaves_a_tunnel_of_ones_own_running(make_sshd, echo, cli):
    sshd = make_sshd()
    port = port_of(started(cli("open", sshd.address, echo.address, *sshd.flags, "-d", "--json", "--name", "mine")))
    sshd.authorized_keys.write_text("")
    done = cli("restart", "mine")
    assert (done.returncode, "left as it was" in done.stderr, exchange(port)) == (12, True, b"ping")


def test_a_restart_that_fails_after_the_close_says_how_to_start_again(sshd, echo, cli, home, monkeypatch):
    (home / "run").mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("TUNNELKIT_PASSWORD", "hunter2")
        cli("open", sshd.address, f"s=./run/s:{echo.address}", "db=a:1", *sshd.flags, "-d", "--name", "mine")
    (home / "run").rename(home / "moved")
    said = cli("restart", "mine").stderr
    assert f"`tunnelkit open {sshd.address} s={home}/run/s:{echo.address} db=a:1 --detach --name mine`" in said
    assert "password" in said and "hunter2" not in said


@pytest.mark.parametrize("name", ["mine", "db"])
def test_restart_keeps_the_working_folder_of_the_start(write_file, sshd, echo, cli, home, monkeypatch, name):
    (home / "px").write_text(f"#!/bin/sh\nexec {shlex.join([TUNNELKIT, 'connect', sshd.address, *sshd.flags])} $1:$2\n")
    (home / "px").chmod(0o700)
    option = "ProxyCommand=./px %h %p"
    write_file(db={"targets": [echo.address], "ssh_option": [option]})
    own = [sshd.address, echo.address, *sshd.flags, "-o", option, "--name", name]
    started(cli("open", *(["@db"] if name == "db" else own), "-d", "--json"))
    (home / "sub").mkdir()
    monkeypatch.chdir(home / "sub")
    cli("reload", name)
    assert exchange(port_of(started(cli("restart", name, "--json")))) == b"ping"


def test_restart_applies_what_reload_cannot(write_file, echo, cli):
    write_file(db={"targets": [echo.address]})
    port = port_of(started(cli("up", "-d", "--json")))
    write_file(db={"targets": [echo.address], "bind": "127.0.0.2"})
    assert "tunnelkit restart db" in cli("reload").stderr
    assert started(cli("restart", "db", "--json"))["forwards"][0]["address"] == f"127.0.0.2:{port}"


def stall_an_upload(port):
    with dial(port) as sock, contextlib.suppress(TimeoutError):
        sock.settimeout(0.5)
        sock.sendall(bytes(256 << 20))


def test_a_restart_that_cuts_off_an_upload_fails_but_still_starts_the_tunnel(write_file, make_target, cli):
    write_file(db={"targets": [make_target(deaf).address], "drain": 0})
    stall_an_upload(port := port_of(started(cli("up", "-d", "--json"))))
    done = cli("restart", "db")
    assert (done.returncode, "not delivered" in done.stderr, is_listening(port)) == (1, True, True)


@pytest.mark.parametrize("worker", ["thread", "process"])
def test_leaving_a_with_block_raises_for_an_upload_that_is_cut_off(sshd, make_target, worker):
    entrance = library.open(sshd.address, make_target(deaf).address, worker=worker, drain=0, **sshd.settings)
    with pytest.raises(library.UndeliveredError), entrance as tunnel:
        stall_an_upload(tunnel.port)


def check_told_apart(start, places):
    """Check that `start` gives each of two places a tunnel, the same one each time. Return their ports."""

    def tunnels():
        return [(status["name"], status["pid"], port_of(status)) for status in map(started, map(start, places))]

    (name, _, port), (other_name, _, other_port) = first = tunnels()
    assert (other_name.startswith(f"{name}-"), port != other_port, tunnels()) == (True, True, first)
    assert [start(place, "--name", "mine").returncode for place in places] == [0, 2]
    return port, other_port


def test_an_alias_that_ssh_config_has_sent_elsewhere_is_another_tunnel(sshd, link, echo, home):
    def start(port, *more):
        (home / "config").write_text(f"Host box\n HostName 127.0.0.1\n User {sshd.user}\n Port {port}\n")
        return tunnelkit("open", "box", echo.address, *sshd.flags[:4], "-F", "config", "-d", "--json", *more)

    check_told_apart(start, [sshd.port, link.port])
    assert link.accepted == 1


def test_another_consul_agent_is_another_tunnel(sshd, make_target, stack, tmp_path_factory):
    def start(agent, *more):
        variables = {"CONSUL_HTTP_ADDR": agent.address}
        return tunnelkit("open", sshd.address, "consul://db", *sshd.flags, "-d", "--json", *more, env=variables)

    agents = [stack.enter_context(Agent(tmp_path_factory.mktemp("consul"))) for _ in range(2)]
    for agent, name in zip(agents, "ab", strict=True):
        agent.call("PUT", "agent/service/register", {"Name": "db", "Port": make_target(says(name)).port})
        until(lambda agent=agent: agent.call("GET", "health/service/db?passing"))
    assert [exchange(port) for port in check_told_apart(start, agents)] == [b"a", b"b"]


def test_run_takes_its_tunnel_from_the_environment(sshd, echo):
    environment = {f"TUNNELKIT_{name.upper()}": value for name, value in sshd.settings.items()}
    environment |= {"TUNNELKIT_GATEWAY": sshd.address, "TUNNELKIT_TARGETS": f"db={echo.address}"}
    script = "import socket; s = socket.create_connection(('{db.host}', {db.port})); s.send(b'a'); print(s.recv(1))"
    assert tunnelkit("run", "--", sys.executable, "-c", script, env=environment).stdout == "b'a'\n"


@pytest.mark.parametrize(
    ("entry", "awaited", "code", "cause"),
    [
        ({"gateway": "me@127.0.0.1:1"}, [], 10, "refused"),
        ({"user": "nobody-at-all"}, ["db"], 12, "rejected"),
        ({"hold": "soon"}, [], 2, "Bad value"),
        ({"user": "${UNSET}"}, ["web"], 2, "needs the variable UNSET"),
    ],
)
def test_wait_ends_with_the_failure_of_an_up_that_failed_at_once(write_file, entry, awaited, code, cause):
    write_file(db={"targets": ["a:1"], **entry}, **{name: {} for name in awaited if name != "db"})
    with Running("up") as up:
        done = tunnelkit("wait", *awaited, "--timeout", "1h")
        assert (up.wait(), done.returncode, cause in done.stderr) == (code, code, True), done


def test_wait_ends_with_the_failure_of_the_environments_tunnel():
    variables = {"TUNNELKIT_GATEWAY": f"me@127.0.0.1:{free_port()}", "TUNNELKIT_TARGETS": f"a:{free_port()}"}
    variables |= {"TUNNELKIT_HEALTH": str(free_port()), "TUNNELKIT_SSH_CONFIG": "none"}
    with Running("up", env=variables) as up:
        done = tunnelkit("wait", "--timeout", "1h", env=variables)
        assert (up.wait(), done.returncode, "refused" in done.stderr) == (10, 10, True), done


def test_status_says_when_a_tunnel_is_up_but_not_ready(write_file, cli):
    write_file(db={"targets": [f"127.0.0.1:{free_port()}"], "check": True})
    with Running("up"):
        text = until(lambda: "refused" in (shown := cli("status").stdout) and shown)
    assert text.startswith("db: up but not ready, through")


def test_a_forward_is_found_by_its_target(sshd):
    targets = [f"10.0.0.{number}:6379" for number in (11, 12, 13)]
    with library.open(sshd.address, *targets, "a=db:1", "b=db:1", **sshd.settings) as tunnel:
        assert [tunnel[target].name for target in targets] == ["port6379", "port6379_6379", "port6379_6379_2"]
        for key, message in (("db:1", "Several forwards lead to db:1: a, b"), ("db:2", "No forward")):
            with pytest.raises(KeyError, match=message):
                tunnel[key]


@pytest.mark.parametrize("detach", [["-d"], []])
def test_entries_that_share_a_rejected_key_cost_at_most_two_logins(make_sshd, write_file, home, detach):
    sshd = make_sshd()
    entry = {"gateway": sshd.address, **sshd.settings, "key": str(make_key(home / "wrong")), "targets": ["a:1"]}
    write_file(**{f"t{number}": entry for number in range(24)})
    done = tunnelkit("up", *detach)
    assert (done.returncode, done.stderr.count("rejected the login")) == (12, 24)
    assert 1 <= sshd.count("Connection from") <= 2


def test_detached_entries_all_start_at_a_gateway_that_takes_one_login_at_a_time(make_sshd, write_file, cli):
    sshd = make_sshd("MaxStartups 1")
    write_file(**{f"t{number}": {"gateway": sshd.address, **sshd.settings, "targets": ["a:1"]} for number in range(4)})
    assert (cli("up", "-d").returncode, sshd.count("Accepted publickey")) == (0, 4)


def test_tab_in_bash_offers_entries_aliases_and_forwards(write_file, echo, cli, home):
    write_file(staging={"targets": [f"db={echo.address}"]}, production={})
    cli("up", "staging", "-d")
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text("Host bastion bast*\nInclude more\n")
    (home / ".ssh/more").write_text("Host jumpbox\n")
    environment = {"PS1": "ready> ", "PATH": f"{Path(TUNNELKIT).parent}:{os.environ['PATH']}"}
    with Keyboard(need("bash"), "--norc", "-i", env=environment) as shell:
        shell.type('eval "$(_TUNNELKIT_COMPLETE=source_bash tunnelkit)"; echo $((40 + 2))\n')
        shell.expect("42")
        # Ctrl-A goes to the start of the completed line, which is then printed and not run.
        for typed, whole in [
            ("run @prod", "run @production"),
            ("open bast", "open bastion"),
            ("open me@jum", "open me@jumpbox"),
            ("remove staging d", "remove staging db"),
        ]:
            shell.expect("ready> ")
            shell.type(f"tunnelkit {typed}\t\x01printf '%s,' \n")
            shell.expect(f"tunnelkit,{whole.replace(' ', ',')},")
