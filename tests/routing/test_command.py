"""A routed command's life: how it starts, what it inherits, and what becomes of the processes that it leaves."""

import json
import os
import shlex
import signal
import sys
import threading

import pytest

from tests.lab.command import TUNNELKIT
from tests.lab.keyboard import CTRL_C, CTRL_Z, Keyboard
from tests.lab.processes import started_with, state, visible
from tests.lab.programs import need
from tests.lab.target import read_all
from tests.lab.waiting import PATIENCE, free_port, until
from tests.routing.networks import PUBLIC, ROUTES, Shell, python
from tunnelkit.run.routing import checks

SURVEY = 'print(*(outcome(where, host) for host in sys.argv[1:]), outcome(udp().sendto, b"", ("10.0.0.5", 7)), sep=",")'


def test_streams_descriptors_limits_and_the_status_pass_through(networks, home):
    script = (
        "cat; echo said >&2; echo more >/dev/fd/$1; ls /proc/$$/fd; ulimit -n; env --list-signal-handling true 2>&1"
    )
    with open(home / "extra", "w") as extra:
        words = ["--", "sh", "-c", script + "; kill -PIPE $$", "sh", extra.fileno()]
        plain, routed = (
            networks.tunnelkit("run", *networks.gateway, *routes, *words, input="in\n", pass_fds=[extra.fileno()])
            for routes in ([], ROUTES)
        )
    assert (routed.returncode, routed.stdout, routed.stderr) == (141, plain.stdout, "said\n")
    assert (home / "extra").read_text() == "more\n"


def test_it_works_on_a_python_that_was_built_against_old_headers(networks, home):
    lacking = "os.memfd_create, os.pidfd_open, signal.pidfd_send_signal"
    code = f"import contextlib, os, signal\nwith contextlib.suppress(AttributeError): del {lacking}"
    (home / "sitecustomize.py").write_text(code)
    script = "curl -s web.internal; kill $(cut -d' ' -f4 /proc/$PPID/stat); exec sleep 60"
    done = networks.tunnelkit(
        "run", *networks.gateway, *ROUTES, "--", "sh", "-c", script, env={"PYTHONPATH": str(home)}
    )
    assert (done.returncode, done.stdout, done.stderr) == (143, "site 10.0.0.5", "")


def test_a_command_that_is_not_found(networks):
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", "no-such-program")
    assert done.returncode == 127 and "command not found" in done.stderr


def test_a_login_that_fails_leaves_no_supervisor(networks, home):
    done = networks.tunnelkit("run", "127.0.0.1:1", *networks.sshd.flags, *ROUTES, "--", "echo", "started")
    assert (done.returncode, done.stdout, started_with(home)) == (125, "", [])


def test_the_terminal_job_control_and_signals(networks):
    code = """
        watched = {signal.SIGINT, signal.SIGTERM}; signal.pthread_sigmask(signal.SIG_BLOCK, watched)
        print("pids", os.getpid(), os.getpgrp(), os.isatty(0), flush=True)
        print("got", input(), flush=True)
        while signal.sigwait(watched) == signal.SIGINT: print("interrupted at", where("web.internal"), flush=True)
        sys.exit(7)
    """
    (networks.folder / "ask").write_text(
        shlex.join([TUNNELKIT, "run", *networks.gateway, *ROUTES, "--", *python(code)])
    )
    with Keyboard(*networks.on_laptop(need("bash"), "--norc", "-i"), env={"PS1": "ready> "}) as shell:
        shell.answer("ready> ", 'eval "$(cat ask)"\n')
        pid, run_pid = map(int, shell.expect(" True").split()[-2:])
        shell.type(CTRL_Z)
        until(lambda: state(pid) == "T", "the command to stop")
        shell.answer("Stopped", "fg >/dev/null; echo status $?\n")
        until(lambda: state(pid) != "T", "the command to go on")
        shell.type("hello\n")
        shell.answer("got hello", CTRL_C)
        shell.expect("interrupted at site 10.0.0.5")
        os.kill(run_pid, signal.SIGTERM)
        assert "interrupted" not in shell.expect("status 7")


def test_an_upload_is_delivered_though_the_command_ends_at_once(networks):
    sizes, has_ended = [], threading.Event()

    def serve(sock):
        has_ended.wait(1)
        sizes.append(len(read_all(sock)))

    networks.site.serve(port := free_port(), serve)
    code = f"""
        for _ in range(20): socket.create_connection(("10.0.0.5", {port}), 30).sendall(bytes(100_000))
        os._exit(0)
    """
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", *python(code))
    has_ended.set()
    assert (done.returncode, done.stderr) == (0, "")
    until(lambda: sizes == [100_000] * 20)


def test_a_process_that_outlives_run_keeps_its_ordinary_network_and_no_more(networks, home):
    code = f"""
        hosts = ["web.internal", "10.0.0.5", socket.gethostbyname("web.internal"), "www.example", "127.0.0.1"]
        print(os.getppid(), flush=True)
        if not os.fork():
            os.setsid(); os.dup2(os.open("{home}/report", os.O_WRONLY | os.O_CREAT), 1); os.close(2)
            open("{home}/go").read(); print(os.getppid()); sys.argv[1:] = hosts; {SURVEY}
    """
    os.mkfifo(home / "go")
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", *python(code), env={"TUNNELKIT_PASSWORD": "pw!"})
    supervisor = int(done.stdout)  # That the pipes have ended shows that the supervisor holds none of them.
    assert done.returncode == 0 and "pw!" not in visible(supervisor)
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
        os.kill(supervisor, number)
    (home / "go").write_text("")
    until(lambda: not state(supervisor), "the supervisor to end")
    assert (home / "report").read_text().splitlines() == [
        str(supervisor),  # Under Yama, it could not otherwise read the orphan's memory.
        f"no such name,ECONNREFUSED,ECONNREFUSED,laptop {PUBLIC},laptop 127.0.0.1,ENETUNREACH",
    ]


@pytest.mark.parametrize("confinement", ["plain", "docker"])
def test_after_kill_9_connections_are_reset_and_nothing_routed_is_tried_locally(networks, confinement):
    with Shell(networks, *networks.gateway, *ROUTES, confinement=confinement) as shell:
        code = f"""
            sock = socket.create_connection(("web.internal", 7)); sock.send(b"x"); sock.recv(1)
            os.kill({shell.pid}, signal.SIGKILL); print(outcome(sock.recv, 1))
        """
        assert shell.python(code) == "ECONNRESET"
        shell.wait()
        assert shell.python(SURVEY, "web.internal", "10.0.0.5", "fd00::5", "www.example", "::1") == (
            f"no such name,ECONNREFUSED,ECONNREFUSED,laptop {PUBLIC},laptop ::1,ENETUNREACH"
        )
    until(lambda: not state(shell.supervisor_pid), "the supervisor to end")


def test_without_its_supervisor_a_command_reaches_nothing_and_is_ended(networks):
    code = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getppid(), signal.SIGKILL); signal.sigwait([signal.SIGTERM]); print(outcome(where, "10.0.0.5"))
    """
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", *python(code))
    assert (done.returncode, done.stdout) == (125, "ENOSYS\n") and "supervisor was killed" in done.stderr


def test_where_it_cannot_route_it_says_why_and_runs_nothing(networks, shared_shell):
    words = ["run", *networks.gateway, *ROUTES, "--", "echo", "started"]
    done = networks.tunnelkit(*words, confinement="no-seccomp")
    assert (done.returncode, done.stdout) == (125, "")
    assert "does not allow a seccomp filter" in done.stderr and "--proxy" in done.stderr
    nested = shared_shell("plain").run("sh", "-c", '"$@" 2>&1; echo $?', "sh", TUNNELKIT, *words)
    assert "an outer `run --route`" in nested and nested.endswith("125") and "started" not in nested


def test_a_system_that_hides_childrens_memory_is_an_error(networks, home):
    """Yama's stricter scopes do that. A supervisor that is not dumpable meets the same refusal on any kernel."""
    (home / "sitecustomize.py").write_text("import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)")
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", "echo", "started", env={"PYTHONPATH": str(home)})
    assert (done.returncode, done.stdout) == (125, "") and "ptrace_scope" in done.stderr and "--proxy" in done.stderr


@pytest.mark.parametrize(
    ("platform", "release", "machine", "why"),
    [("darwin", "24.0", "arm64", "Linux"), ("linux", "5.4.0-9", "x86_64", "5.14"), ("linux", "6.1", "s390x", "arm64")],
)
def test_other_systems_are_told_of_the_proxy(monkeypatch, platform, release, machine, why):
    with monkeypatch.context() as patch, pytest.raises(checks.CannotRoute, match=f"{why}.*--proxy"):
        patch.setattr(sys, "platform", platform)
        patch.setattr(os, "uname", lambda: os.uname_result(("", "", release, "", machine)))
        checks.check_system()


def test_an_entrys_routes_work_beside_its_forwards_and_over_its_running_tunnel(networks, home, stack):
    entry = {"gateway": networks.sshd.address, **networks.sshd.settings}
    entry |= {"targets": ["web=10.0.0.7:80"], "route": ["*.internal"]}
    file = home / "tunnelkit.toml"
    file.write_text("version = 1\n[tunnels.work]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in entry.items()))
    survey = python('print(where("127.0.0.1", {web.port}), outcome(where, "10.0.0.5", 1), where(sys.argv[1]), sep=",")')

    def tunnelkit(command, name, *more):
        done = networks.tunnelkit(command, name, "-f", file, *more)
        assert done.returncode == 0, done.stderr
        return done.stdout

    tunnelkit("up", "work", "--detach")
    stack.callback(networks.tunnelkit, "close", "--all")
    logins = networks.sshd.count("Accepted publickey")
    by_name = python('print(where("127.0.0.1", {web.port}), where("web.internal"), sep=",")')
    assert tunnelkit("run", "@work", "--", *by_name) == "site 10.0.0.7,site 10.0.0.5\n"
    own = tunnelkit("run", "@work", "--route", "10.0.0.0/8", "--", *survey, "10.0.0.6")
    assert own == "site 10.0.0.7,ECONNREFUSED,site 10.0.0.6\n"
    status = json.loads(tunnelkit("status", "work", "--json"))
    assert (status["connections_total"], status["errors"]) == (5, {"target_refused": 1})
    assert [forward["name"] for forward in status["forwards"]] == ["web"]
    in_all = tunnelkit("status", "work").splitlines()[-1].split()
    assert (in_all[0], in_all[4], in_all[-1]) == ("(all)", "5", "target_refused=1")
    assert networks.sshd.count("Accepted publickey") == logins


def test_routed_connections_wait_their_turn_under_max_connections(networks):
    code = f"""
        first, second = (socket.create_connection(("10.0.0.5", 7), {PATIENCE}) for _ in range(2))
        first.send(b"1"); second.send(b"2"); print(first.recv(1), select.select([second], [], [], 0.2)[0])
        first.close(); print(second.recv(1))
    """
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--max-connections", "1", "--", *python(code))
    assert done.stdout == "b'1' []\nb'2'\n"


def test_routes_bypass_a_proxy_that_the_user_has_set(networks):
    curl = [need("curl"), "-sS", "-w", ",", "http://web.internal/", "http://10.0.0.6/", "http://www.example/"]
    done = networks.tunnelkit("run", *networks.gateway, *ROUTES, "--", *curl, env={"http_proxy": "http://127.0.0.9:80"})
    assert done.stdout == "site 10.0.0.5,site 10.0.0.6,laptop 127.0.0.9,"


def test_doctor_says_where_each_host_leads_and_whether_it_answers(networks):
    hosts = ["web.internal:80", "10.0.0.6", "rds.example", "www.example", "nowhere.internal:80"]
    done = networks.tunnelkit("doctor", *networks.gateway, *ROUTES, *hosts, "--json")
    steps = [step for step in json.loads(done.stdout)["steps"] if step["step"] in ("routing", "route", "target")]
    expected = [
        "this machine can route *.internal, 10.0.0.0/8, fd00::/8",
        *("web.internal is routed", "web.internal:80 takes connections"),
        *("10.0.0.6 is routed", "10.0.0.6 answers"),
        *("rds.example is routed, at 10.0.0.9", "rds.example answers"),
        "www.example is not routed",
        *("nowhere.internal is routed", "nowhere.internal"),
    ]
    assert all(part in step["detail"] for part, step in zip(expected, steps, strict=True)), steps
    assert ([step["ok"] for step in steps], done.returncode) == ([True] * 9 + [False], 14)

    done = networks.tunnelkit("doctor", *networks.gateway, *ROUTES, confinement="no-seccomp")
    assert done.returncode == 2 and "--proxy" in done.stdout
