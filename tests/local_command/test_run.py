"""`tunnelkit run`: what the command is given, and how it ends."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.lab.command import TUNNELKIT, Running, tunnelkit
from tests.lab.keyboard import CTRL_C, CTRL_Z, Keyboard
from tests.lab.processes import in_session, started_with, state, visible
from tests.lab.programs import need
from tests.lab.sshd import make_key
from tests.lab.waiting import eventually, free_port, until
from tunnelkit.config.sources import make_plan
from tunnelkit.errors import SettingsError
from tunnelkit.model.status import ForwardStatus
from tunnelkit.run.local_command import ChildProcess, LocalCommand
from tunnelkit.run.variables import fill_in, variables

PYTHON = [sys.executable, "-IS", "-c"]

PING = """
import os, socket
def ping():
    with socket.create_connection((os.environ["TUNNEL_DB_HOST"], os.environ["TUNNEL_DB_PORT"])) as sock:
        sock.sendall(b"ping")
        return sock.recv(4).decode()
"""

# Reports each signal as it comes, so that one too many shows up before the next. SIGUSR2 ends it.
REPORTER = f"""{PING}
import signal
watched = {{signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print("started", flush=True)
while (number := signal.sigwait(watched)) != signal.SIGUSR2:
    print(signal.Signals(number).name, ping(), flush=True)
raise SystemExit(7)
"""


@pytest.fixture
def run(sshd, echo):
    return ["run", sshd.address, f"db={echo.address}", *sshd.flags]


def forwards_with(*forwards):
    counters = (0, 0, 0, 0, {})
    return [ForwardStatus(*f, *counters) for f in forwards]


FORWARDS = forwards_with(
    ("db", "db:5432", "127.0.0.1", 4000, "127.0.0.1:4000", "local"),
    ("six", "db:5432", "::1", 4001, "[::1]:4001", "local"),
    ("socks", None, "127.0.0.1", 1080, "127.0.0.1:1080", "socks"),
    ("docker", "/run/docker.sock", None, None, "/tmp/d.sock", "local"),
)


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{db.host} {db.port} {db.address} {db.url}/v1", "127.0.0.1 4000 127.0.0.1:4000 http://127.0.0.1:4000/v1"),
        ("{six.host} {six.url}", "::1 http://[::1]:4001"),
        ("{socks.url}", "socks5h://127.0.0.1:1080"),
        ("unix://{docker.address}", "unix:///tmp/d.sock"),
        ('{"port":{db.port}}', '{"port":4000}'),
        *((text, text) for text in ("{}", "{0}", "{db}", "{db.user}", "{other.port}", "{{.ID}}", "{print $1}", "}{")),
    ],
)
def test_only_the_tunnels_own_placeholders_are_filled_in(text, filled):
    assert fill_in(text, FORWARDS) == filled


def test_a_misspelt_placeholder_is_pointed_out_and_a_socket_has_no_port(caplog):
    assert fill_in("{dbb.port}", FORWARDS) == "{dbb.port}"
    assert "Did you mean db?" in caplog.text
    with pytest.raises(SettingsError, match="unix socket"):
        fill_in("{docker.port}", FORWARDS)
    assert [name for name in variables(make_plan("gw"), FORWARDS) if "DOCKER" in name] == ["TUNNEL_DOCKER_ADDRESS"]


def test_the_command_gets_the_addresses_its_own_arguments_and_no_secret(sshd, echo, home):
    (home / "phrase").write_text("hunter2")
    secrets = {
        "TUNNELKIT_KEY": sshd.key.read_text(),
        "TUNNELKIT_PASSWORD": "hunter2",
        "TUNNELKIT_KEY_PASSPHRASE_FILE": str(home / "phrase"),
    }
    words = ["{db.port}", "--", "--help", "-v", "$HOME; *", "", "{}"]
    script = PING + "import json, sys; print(json.dumps([ping(), sys.argv[1:], dict(os.environ)]))"
    done = tunnelkit(
        *("run", sshd.address, "-L", f"db={echo.address}", *sshd.flags[2:], "--env", "URL={db.url}/?a=b"),
        *("--", *PYTHON, script, *words),
        env=secrets | {"TUNNELKIT_HOLD": "7"},
    )
    assert (done.returncode, done.stderr) == (0, "")
    answer, arguments, environment = json.loads(done.stdout)
    port = environment["TUNNEL_DB_PORT"]
    assert (answer, arguments) == ("ping", [port, *words[1:]])
    assert (environment["TUNNEL_DB_ADDRESS"], environment["URL"]) == (
        f"127.0.0.1:{port}",
        f"http://127.0.0.1:{port}/?a=b",
    )
    assert [name for name in environment if name.startswith("TUNNELKIT_")] == ["TUNNELKIT_HOLD"]


def test_streams_other_descriptors_and_the_status_pass_through_with_a_10_mb_line(run, home):
    line = os.urandom(10_000_000).replace(b"\n", b" ")
    with open(home / "extra", "w") as extra:
        script = f"cat; echo said >&2; echo more >/dev/fd/{extra.fileno()}; exit 2"
        done = tunnelkit(*run, "--", "sh", "-c", script, input=line, pass_fds=[extra.fileno()])
    assert (done.returncode, done.stderr, done.stdout == line) == (2, b"said\n", True)
    assert (home / "extra").read_text() == "more\n"


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 255"], 255),
        (["sh", "-c", "kill -KILL $$"], 137),
        (["sh", "-c", "kill -PIPE $$"], 141),  # Python ignores it; the command must not inherit that
        (["no-such-program-here"], 127),
        (["/etc/passwd"], 126),
    ],
)
async def test_the_status_is_as_in_a_shell(words, code):
    assert await LocalCommand().run(words, os.environ, ChildProcess()) == code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gw", "db:1"], "command is missing"),
        (["--", "touch", "ran"], "gateway is missing"),
        (["gw", "--bogus", "--", "touch", "ran"], "--bogus"),
        (["gw", "--env", "NAME", "--", "touch", "ran"], "KEY=VALUE"),
    ],
)
def test_bad_usage_exits_125(arguments, message, cli):
    done = cli("run", *arguments)
    assert (done.returncode, done.stdout, message in done.stderr) == (125, "", True)


@pytest.mark.parametrize("message", ["refused", "is not running"])
def test_without_a_tunnel_it_exits_125_and_runs_nothing(message, home, cli):
    arguments = [f"me@127.0.0.1:{free_port()}", "-F", "none"] if message == "refused" else ["--name", "db"]
    done = cli("run", *arguments, "--", "touch", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert message in done.stderr
    assert not (home / "ran").exists()


def test_each_signal_arrives_once_with_the_tunnel_up_and_no_process_is_left(run, home):
    def defaults():  # a CI runner may have started the tests with some of them ignored
        for name in ("SIGHUP", "SIGQUIT"):
            signal.signal(getattr(signal, name), signal.SIG_DFL)

    environment = {"TUNNELKIT_PASSWORD": "hunter2"}
    with Running(*run, "--", *PYTHON, REPORTER, env=environment, preexec_fn=defaults) as running:
        assert running.stdout.readline() == "started\n"
        assert not any("hunter2" in visible(pid) for pid in in_session(running.pid) if pid != running.pid)
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
            for send in (os.kill, os.killpg):
                send(running.pid, getattr(signal, name))
                assert running.stdout.readline() == f"{name} ping\n"
                running.send_signal(signal.SIGUSR1)
                assert running.stdout.readline() == "SIGUSR1 ping\n"
        running.send_signal(signal.SIGUSR2)
        assert (running.stdout.read(), running.wait()) == ("", 7)
        assert in_session(running.pid) == started_with(home) == []


async def test_a_signal_to_the_group_is_not_repeated_however_late_the_witness_dies(monkeypatch):
    command, sent = LocalCommand(), []
    task = asyncio.create_task(command.run(["sleep", "60"], os.environ, ChildProcess()))
    await eventually(lambda: command.process)
    with monkeypatch.context() as patch:
        witness = command.witness
        witness.terminate()
        patch.setattr(os, "kill", lambda pid, number: sent.append(number))
        command.signal(signal.SIGTERM)
        command.pass_on()  # at once, before the witness has had a turn
    assert (sent, witness.returncode) == ([], -signal.SIGTERM)
    command.signal(signal.SIGTERM)
    assert await task == 143


def test_a_tunnel_that_fails_says_so_and_leaves_the_command_to_finish(make_sshd, home):
    sshd = make_sshd()
    with Running("run", sshd.address, *sshd.flags, "--", *PYTHON, REPORTER) as running:
        assert running.stdout.readline() == "started\n"
        sshd.host_key = make_key(home / "new_host_key")
        sshd.restart()
        running.wait_for_log("error:")
        running.send_signal(signal.SIGUSR2)
        assert running.wait() == 7


def test_a_signal_while_connecting_runs_nothing(sshd, link, home):
    link.freeze()
    with Running("run", link.address, *sshd.flags, "--", "touch", "ran") as running:
        until(lambda: link.accepted)
        running.terminate()
        assert (running.wait(), running.log) == (143, "")
    assert not (home / "ran").exists()


def test_the_tunnel_and_its_proxy_command_outlive_ctrl_c_on_a_terminal(sshd, run, home):
    ssh = [need("ssh"), "-F", "none", "-i", sshd.key, "-o", f"UserKnownHostsFile={sshd.known_hosts}", "-p", sshd.port]
    proxy = f"ProxyCommand={shlex.join(map(str, ssh))} -W %h:%p 127.0.0.1"
    with Keyboard(TUNNELKIT, *run, "-o", proxy, "--", *PYTHON, REPORTER) as terminal:
        terminal.expect("started")
        for _ in range(2):
            terminal.type(CTRL_C)
            terminal.expect("SIGINT ping")
            terminal.process.send_signal(signal.SIGUSR1)
            terminal.expect("SIGUSR1 ping")
        terminal.process.send_signal(signal.SIGUSR2)
        assert terminal.wait() == 7
        assert terminal.screen.count("SIGINT") == 2
        assert "warning" not in terminal.screen  # the link never dropped
        assert in_session(terminal.process.pid) == started_with(home) == []


def test_an_interactive_command_has_the_terminal_and_job_control(run, home):
    (home / "ask.py").write_text(
        PING + "print('pid', os.getpid(), os.isatty(0), os.isatty(1), 'end'); print('got', input(), ping())"
    )
    with Keyboard(need("bash"), "--norc", "-i", env={"PS1": "ready> "}) as shell:
        shell.expect("ready> ")
        shell.type(shlex.join([TUNNELKIT, *run, "--", sys.executable, "ask.py"]) + "\n")
        pid = int(shell.expect(" True True end").split()[-1])
        shell.type(CTRL_Z)
        shell.expect("Stopped")
        until(lambda: state(pid) == "T", "the command to stop")
        shell.type("fg; echo status $?\n")
        until(lambda: state(pid) != "T", "the command to go on")
        shell.type("hello\n")
        shell.expect("got hello ping")
        shell.expect("status 0")


def test_it_works_with_closed_standard_streams(run, home):
    script = '"$@" <&- >&- 2>&-'
    assert subprocess.run(["sh", "-c", script, "sh", TUNNELKIT, *run, "--", "sh", "-c", "exit 3"]).returncode == 3


async def test_two_commands_borrow_one_login_and_leave_it_running(sshd, link, echo, background, write_file, cli):
    first = await background(gateway=link.address, idle_timeout="1h")
    show = ["--", *PYTHON, PING + "print(ping(), os.environ['TUNNEL_DB_PORT'])"]
    expected = f"ping {first.forwards[0].port}\n"
    assert tunnelkit("run", "--name", "db", link.address, f"db={echo.address}", *sshd.flags, *show).stdout == expected
    assert tunnelkit("run", "@db", *show).stdout == expected  # with no file at all
    write_file(web={})  # A file that lacks the entry leaves the name to the user.
    assert cli("run", "@db", *show).stdout == expected

    other = cli("run", "--name", "db", link.address, "db=127.0.0.1:1", *sshd.flags, *show)
    assert (other.returncode, "other settings: targets" in other.stderr) == (125, True)
    assert cli("run", "--name", "db", *show).stdout == expected
    assert (link.accepted, bool(state(first.pid))) == (1, True)


@pytest.mark.parametrize(
    ("change", "logins", "advice"),
    [
        ({"hold": 1}, 1, None),
        ({"forward_agent": False}, 2, None),
        ({"port": 1}, 1, "in: port. Run `tunnelkit reload db`"),
        ({"allow": "10.0.0.0/8"}, 1, "cannot change allow, so run `tunnelkit restart db`"),
    ],
    ids=["tuning", "login", "destination", "access"],
)
def test_what_a_setting_decides_says_what_a_change_of_it_means(link, echo, write_file, cli, change, logins, advice):
    entry = {"gateway": link.address, "targets": [f"db={echo.address}"]}
    write_file(db=entry)
    assert cli("up", "--detach").returncode == 0
    write_file(db=entry | change)
    done = cli("run", "@db", "--", "true")
    assert (done.returncode, link.accepted) == (125 if advice else 0, logins)
    assert advice in done.stderr if advice else done.stderr == ""


@pytest.mark.parametrize("is_entry", [False, True])
def test_a_name_keeps_its_port_from_one_run_to_the_next(run, echo, write_file, cli, is_entry):
    write_file(web={"targets": [f"db={echo.address}"]})
    arguments = [*(["run", "@web"] if is_entry else [*run, "--name", "db"]), "--", "echo", "{db.port}"]
    port = int(cli(*arguments).stdout)
    again = cli(*arguments)
    # Another test's client may have been given that port meanwhile.
    assert int(again.stdout) == port or f"Port {port}, which db had last time, is taken" in again.stderr


def test_an_entry_runs_without_a_state_folder(echo, write_file, cli, monkeypatch):
    write_file(db={"targets": [f"db={echo.address}"]})
    monkeypatch.setenv("XDG_STATE_HOME", f"{os.devnull}/state")
    done = cli("run", "@db", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "no port is remembered" in done.stderr


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("[tunnels.db]\ngateway = 'b'\ntargest = ['db:1']", []),
        ("[tunnels.db]\ngateway = '${UNSET}'", []),
        ("[tunnels.bd]\ngateway = 'b'", []),
        ("[tunnels.db", []),
        (None, ["-f", "missing.toml"]),
    ],
)
def test_an_entry_that_cannot_be_read_never_borrows_another_projects_tunnel(
    echo, write_file, cli, home, monkeypatch, text, flags
):
    write_file(db={"targets": ["db=${DB}"]})
    monkeypatch.setenv("DB", echo.address)
    assert cli("up", "--detach").returncode == 0
    monkeypatch.delenv("DB")
    (home / "b").mkdir()
    monkeypatch.chdir(home / "b")
    if text:
        (home / "b/tunnelkit.toml").write_text(text)
    done = cli("run", "@db", *flags, "--", "echo", "ran")
    assert (done.returncode, done.stdout, "error:" in done.stderr) == (125, "", True)
    done = cli("run", "@db", "-f", "../b/../tunnelkit.toml", "--", "echo", "ran")  # its own, though DB is unset
    assert (done.returncode, done.stdout, done.stderr) == (0, "ran\n", "")
