"""`tunnelkit ssh`: a pasted line does what it does for ssh or autossh."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lab.command import TUNNELKIT, Running, tunnelkit
from tests.lab.named import cli, own_folder  # noqa: F401
from tests.lab.processes import started_with
from tests.lab.programs import need
from tests.lab.ssh import ssh, write_config
from tests.lab.target import dial, exchange, has_ipv6, read_all
from tests.lab.waiting import PATIENCE, free_port, until
from tunnelkit.errors import SettingsError
from tunnelkit.ssh.ssh_config.resolver import resolve
from tunnelkit_cli.ssh_arguments import read_arguments

# The last word says where the ports then answer: on loopback, on all addresses, or on the gateway.
LINES = [
    "ssh -fNL {a}:localhost:{echo} box  loopback",
    "ssh -L {a}:localhost:{echo} box -f -N  loopback",
    "ssh -nNT box -L {a}:localhost:{echo} -L {b}:localhost:{echo}  loopback",
    "ssh -D {socks} -C -N -4 -g box  all-ipv4",
    "ssh -N -L :{a}:localhost:{echo} box  all",
    "ssh -N -o GatewayPorts=yes -L{a}:[127.0.0.1]:{echo} -p {port} -l {user} box  all",
    "ssh -N -R {socks} box  gateway",
    "ssh -N -X -t -L {a}:localhost:{echo} box  loopback",
    "ssh -f -L {a}:localhost:{echo} box sleep 10  loopback",
    "ssh -N -o 'LocalForward {a} localhost:{echo}' -D {socks} -- box  loopback",
    "autossh -M 0 -f -N -o 'ServerAliveInterval 30' -o ExitOnForwardFailure=yes -R {a}:localhost:{echo} box  gateway",
]


def answers(address, socks_target=None):
    request = b"\4\1" + socks_target.to_bytes(2) + b"\x7f\0\0\1\0" if socks_target else b""
    with contextlib.suppress(OSError):
        return exchange(address, request + b"ping").endswith(b"ping")
    return False


@pytest.fixture
def config(sshd, home):
    return write_config(home, sshd)


@pytest.fixture
def launch(home):
    """Start a command in the background. It is killed in the end, with any that it has left behind."""
    started = []

    def start(*words, **options):
        started.append(subprocess.Popen(words, stdin=subprocess.DEVNULL, start_new_session=True, **options))
        return started[-1]

    yield start
    for pid in started_with(home, "autossh") + started_with(home, str(home / "ssh_config")):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(params=["control", "tunnelkit"])
def program(request, config):
    """Gives the words that stand for `ssh` or `autossh`."""
    return lambda name="ssh": [*([need(name)] if request.param == "control" else [TUNNELKIT, "ssh"]), "-F", config]


@pytest.mark.parametrize("line", LINES)
def test_a_pasted_line(program, launch, sshd, echo, line):
    ports = {name: free_port() for name in ("a", "b", "socks") if f"{{{name}}}" in line}
    name, *words, where = shlex.split(line.format(**ports, echo=echo.port, port=sshd.port, user=sshd.user))
    process = launch(*program(name), *words)
    if any(word.startswith("-f") for word in words):
        assert process.wait(PATIENCE) == 0
    for kind, port in ports.items():
        target = echo.port if kind == "socks" else None
        until(lambda: answers(port, target), "the port")  # noqa: B023
        assert answers(f"127.0.0.2:{port}", target) == where.startswith("all")
        assert not has_ipv6() or answers(f"[::1]:{port}", target) == (where != "all-ipv4")


@pytest.mark.parametrize(
    "line", ["-L {}:localhost:{} box -f", "-L :{}:localhost:{} box", "ssh -NL {}:localhost:{} box"]
)
def test_where_ssh_would_want_a_shell_there_is_just_the_tunnel(config, launch, echo, line):
    port = free_port()
    launch(TUNNELKIT, "ssh", *line.format(port, echo.port).split(), "-F", config)
    until(lambda: answers(port), "the port")


def test_a_command_has_stdout_and_gives_its_status(program):
    words = [*program(), "-L", f"{free_port()}:localhost:1", "box", "cat;", "echo", "-n", "'a  b';", "exit", "7"]
    done = subprocess.run(words, input="in ", text=True, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (7, "in a  b")


def test_an_open_connection_outlasts_the_command(program, launch, echo, home):
    port, command = free_port(), f"until [ -e {home}/go ]; do sleep 0.05; done; touch {home}/done"
    process = launch(*program(), "-L", f"{port}:localhost:{echo.port}", "box", command)
    until(lambda: answers(port), "the port")
    with dial(port) as client:
        client.sendall(b"a")
        assert client.recv(1) == b"a"
        (home / "go").touch()
        until((home / "done").exists)
        client.sendall(b"b")
        client.shutdown(socket.SHUT_WR)
        assert read_all(client) == b"b"
    assert process.wait(PATIENCE) == 0


def test_clear_all_forwardings_clears_those_of_the_line_too(program, echo):
    words = [*program(), "-oClearAllForwardings=yes", "-oExitOnForwardFailure=yes", "-R", f"{echo.port}:localhost:1"]
    assert subprocess.run([*words, "box", "true"], stdin=subprocess.DEVNULL, timeout=PATIENCE).returncode == 0


def test_a_forward_that_fails_ends_it_only_with_exit_on_forward_failure(program, launch, echo):
    port = free_port()
    words = [*program(), "-4N", "-L", f"{echo.port}:localhost:1", "-L", f"{port}:localhost:{echo.port}", "box"]
    assert launch(*words, "-oExitOnForwardFailure=yes").wait(PATIENCE) != 0
    launch(*words)
    until(lambda: answers(port), "the port")


def test_permit_remote_open_limits_the_proxy_on_the_gateway(program, launch, echo, make_target):
    port, other = free_port(), make_target()
    launch(*program(), "-N", "-R", str(port), "-o", f"PermitRemoteOpen 127.0.0.1:{echo.port}", "box")
    until(lambda: answers(port, echo.port), "the port")
    assert not answers(port, other.port) and other.total == 0


def test_the_tunnel_survives_and_takes_our_long_options(sshd, link, echo, config):
    words = ["-N", "-p", link.port, "box", f"-L0:localhost:{echo.port}", "--json", "--name", "db", "--hold=20"]
    with Running("ssh", "-F", config, *words) as running:
        status = running.ready()
        link.cut()
        assert status["name"] == "db" and until(lambda: answers(status["forwards"][0]["port"]))


def test_a_gateway_is_not_split_at_commas(sshd, home):
    config = write_config(home, sshd, host="a?b")
    assert tunnelkit("ssh", "-F", config, "a,b", "echo", "in").stdout == "in\n"


@pytest.mark.parametrize("flag", ["-t", "-X", "-w0:0", "-Nw0:0"])
def test_what_makes_no_sense_is_refused_by_name(cli, flag):  # noqa: F811
    done = cli("ssh", flag, "box")
    assert done.returncode == 2 and f"-{flag.replace('N', '')[1]} makes no sense" in done.stderr


@pytest.mark.parametrize("line", ["-fNL 1:a:1 box", "-f -N box a:1", "box -L 1:a:1 -f", "-Nf box a:1", "-f box a:1"])
def test_open_says_that_sshs_f_is_detach(cli, line):  # noqa: F811
    done = cli("open", *line.split())
    assert done.returncode == 2 and "--detach" in done.stderr


def test_open_takes_sshs_harmless_flags(sshd, echo):
    with Running("open", "-NnTC4", sshd.address, "-L", f"0:{echo.address}", *sshd.flags, "--json") as running:
        assert answers(running.ready()["forwards"][0]["port"])
    assert "Missing argument" in tunnelkit("open").stderr


@pytest.mark.parametrize(
    "line",
    [
        "-l a -l b c@box",
        "c@box -l a",
        "-oUser=a -l b box",
        "-p1 -oPort=2 ssh://box:3",
        "-6 -4 -oCompression=no -C box",
        "-N box -g -- -p 9",
        "-c aes128-ctr -caes256-ctr -b 127.0.0.1 -A box",
    ],
)
def test_which_value_wins_is_as_in_ssh(line):
    control = dict(row.split(" ", 1) for row in ssh("-G", "-F", "none", *line.split()).stdout.splitlines())
    found = read_arguments(line.split())
    user, port = found.settings.get("user"), found.settings.get("port")
    ours = resolve(
        found.gateway, file="none", options=found.overrides + found.options, user=user, port=port and int(port)
    )
    assert (ours.user, str(ours.port), ours.address_family) == (
        control["user"],
        control["port"],
        control["addressfamily"],
    )
    assert (ours.compression, ours.gateway_ports) == (control["compression"] == "yes", control["gatewayports"] == "yes")
    assert ours.algorithms.get("Ciphers") in (None, control["ciphers"])


@given(
    st.lists(st.text('-fNLMo0:@,[] t\\"\n', max_size=6) | st.sampled_from(["--", "--name", "box", "ssh"]), max_size=6)
)
def test_any_words_give_single_lines_or_a_settings_error(words):
    with contextlib.suppress(SettingsError):
        found = read_arguments(words, ["--name"])
        assert all(line.isprintable() for line in found.overrides) and not found.gateway.startswith("-")


def test_a_sockets_mask_and_unlinking_are_as_in_ssh(program, launch, echo, home, stack):
    path = home / "db.sock"
    holder = stack.enter_context(socket.socket(socket.AF_UNIX))
    holder.bind(str(path))
    holder.listen()
    options = ["-oStreamLocalBindUnlink=yes", "-oStreamLocalBindMask=0111"]
    launch(*program(), "-N", *options, "-L", f"./db.sock:{echo.address}", "box", cwd=home)

    def has_mode():
        with contextlib.suppress(FileNotFoundError):
            return path.stat().st_mode & 0o777 == 0o666

    until(has_mode, "the new socket")
    until(lambda: answers(str(path)), "an answer")


def test_an_ignored_keyword_that_bears_on_a_tunnel_is_logged(config):
    done = tunnelkit("ssh", "-F", config, "-oChannelTimeout=direct-tcpip=5", "-oSendEnv=LANG", "box", "true")
    assert "ChannelTimeout (-o) has no effect" in done.stderr and "SendEnv" not in done.stderr


def status_of(*words, **options):
    return subprocess.run(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, timeout=PATIENCE, **options
    ).returncode


def test_a_script_controls_its_tunnel_through_the_control_path(program, launch, echo, home):
    first, second = (f"{free_port()}:{echo.address}" for _ in range(2))
    ports = [int(each.partition(":")[0]) for each in (first, second)]

    def ask(*words, path="./ctl-%p"):
        return status_of(*program(), "-S", path, *words, "box", cwd=home)

    assert ask("-O", "check") == 255
    assert ask("-fNM", "-L", first) == 0
    assert (ask("-O", "check"), ask("-O", "check", path="./other")) == (0, 255)
    assert ask("-O", "forward", "-L", first, "-L", second) == 0 and all(map(answers, ports))
    assert ask("-O", "cancel", "-L", first) == 0
    until(lambda: [*map(answers, ports)] == [False, True], "the first port to close")
    words = [*program(), "-S", "./ctl-%p", "-O", "forward", "-R", f"0:{echo.address}", "box"]
    assert answers(int(subprocess.check_output(words, cwd=home)))
    assert ask("-O", "exit") == 0
    until(lambda: not answers(ports[1]) and ask("-O", "check") == 255, "the end")
    assert ask("-O", "exit") == 255


def test_masters_with_other_paths_are_apart_in_the_foreground_or_not(program, launch, home):
    def ask(path, *words):
        return status_of(*program(), "-S", home / path, *words, "box")

    foreground = launch(*program(), "-NM", "-S", home / "a", "box")
    until(lambda: ask("a", "-O", "check") == 0, "the master")
    assert ask("b", "-NM", "-o", "ControlPersist=yes") == 0
    assert ask("a", "-O", "exit") == 0
    foreground.wait(PATIENCE)
    assert (ask("b", "-O", "check"), ask("b", "-O", "exit")) == (0, 0)


def test_an_autossh_line_waits_for_the_network_and_is_stopped_by_its_pid_file(program, launch, link, echo, home):
    port, file = free_port(), home / "pid"
    link.take_down()
    words = ["-f", "-N", "-p", str(link.port), "-R", f"{port}:{echo.address}", "box"]
    variables = os.environ | {"AUTOSSH_PIDFILE": str(file)}
    assert status_of(*program("autossh"), "-M", "0", *words, env=variables) == 0
    pid = until(lambda: file.exists() and file.read_text().strip(), "the pid file")
    assert int(pid) in started_with(home, f"{port}:{echo.address}")
    link.restore()
    until(lambda: answers(port), "the port")
    os.kill(int(pid), signal.SIGTERM)
    until(lambda: not file.exists() and not answers(port), "the end")


def test_a_plain_line_fails_without_a_network_unless_autosshs_gate_is_off(config, link, echo, stack):
    link.take_down()
    words = ["ssh", "-F", config, "-N", "-p", link.port, "-L", f"{free_port()}:{echo.address}", "box"]
    running = stack.enter_context(Running(*words, env={"AUTOSSH_GATETIME": "0", "AUTOSSH_MAXSTART": "3"}))
    running.wait_for_log("Trying again")
    assert "no effect in tunnelkit: AUTOSSH_MAXSTART." in running.log
    running.kill()
    assert tunnelkit(*words, "-f").returncode == 10


def test_an_autossh_line_that_can_never_work_fails_at_once(config, home):
    words = ["ssh", "-F", config, "-M0", "-fN", "-D0", "box"]
    assert tunnelkit(*words, "-oUserKnownHostsFile=/dev/null").returncode == 11
    done = tunnelkit(*words, env={"AUTOSSH_PIDFILE": str(home / "missing/pid")})
    assert done.returncode == 2 and "Cannot write AUTOSSH_PIDFILE" in done.stderr


def test_flags_that_a_stored_name_leaves_out_keep_its_remembered_port(config, echo, cli):  # noqa: F811
    def start(*flags):
        status = json.loads(cli("ssh", "-F", config, "-fN", f"-L0:{echo.address}", *flags, "box", "--json").stdout)
        assert cli("close", status["name"]).returncode == 0
        return status["name"], status["forwards"][0]["port"]

    assert start() == start("-K", "-k", "-M", "-S", "./ctl")
