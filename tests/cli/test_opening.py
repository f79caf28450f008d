import asyncio
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest

from tests import demo_picture
from tests.lab.command import Running, tunnelkit
from tests.lab.sshd import make_key
from tests.lab.target import dial, endless, exchange, read_all
from tests.lab.waiting import free_port, until


def test_a_normal_run_prints_each_forward_and_each_change_of_state(sshd, link, echo):
    arguments = [link.address, f"a={echo.address}", "-L", f"bb={echo.address}", *sshd.flags]
    with Running("open", *arguments) as process:
        lines = [process.stdout.readline().split() for _ in range(2)]
        assert [(name, arrow, target) for name, _, arrow, target in lines] == [
            ("a", "->", echo.address),
            ("bb", "->", echo.address),
        ]
        assert exchange(lines[0][1]) == b"ping"
        assert "warning" not in process.log.lower()
        link.cut()
        assert exchange(lines[1][1]) == b"ping"
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        states = [
            "Connecting to",
            "Connected to",
            "warning: The link .* Reconnecting",
            "warning: Connected to",
            "The .* closed",
        ]
        assert re.fullmatch(".*\n".join([*states, ""]), process.log)


def test_sigterm_drains_and_exits_0(sshd, make_target):
    finish = threading.Event()

    async def slow_reply(reader, writer):
        writer.write(b"begin ")
        await asyncio.to_thread(finish.wait, 30)
        writer.write(b"end")

    with Running("open", sshd.address, make_target(slow_reply).address, "--json", "--drain=1h", *sshd.flags) as process:
        report = process.ready()
        assert (report["name"], report["pid"], report["state"]) == (None, process.pid, "up")
        with dial(port := report["forwards"][0]["port"]) as sock:
            assert sock.recv(6) == b"begin "
            process.terminate()
            process.wait_for_log("Draining")
            with pytest.raises((ConnectionRefusedError, ConnectionResetError)):
                until(lambda: dial(port).close())
            finish.set()
            assert read_all(sock) == b"end"
        assert process.wait(30) == 0


@pytest.mark.parametrize(("last", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_a_second_signal_ends_it_at_once_and_even_a_kill_resets_clients(sshd, make_target, last, code):
    with Running("open", sshd.address, make_target(endless).address, "--json", "--drain=1h", *sshd.flags) as process:
        with dial(process.ready()["forwards"][0]["port"]) as sock:
            assert sock.recv(1)
            process.terminate()
            process.wait_for_log("Draining")
            process.send_signal(last)
            assert process.wait(30) == code
            with pytest.raises(ConnectionResetError):
                read_all(sock)


def test_it_exits_with_the_code_of_a_later_failure(make_sshd, echo, home):
    sshd = make_sshd()
    with Running("open", sshd.address, echo.address, "--json", *sshd.flags) as process:
        process.ready()
        sshd.host_key = make_key(home / "other")
        sshd.restart()
        assert process.wait(30) == 11
        assert process.log.count("has changed") == 1


def test_each_failure_has_its_own_message_and_exit_code(sshd, make_sshd, echo, home, stack):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    strict = make_sshd("AllowTcpForwarding no")
    wrong_key, no_hosts = ["-i", make_key(home / "wrong"), *sshd.flags[2:]], sshd.flags[:2]
    cases = [
        (10, "Cannot resolve the name", ["x" * 64 + ".invalid", "db:1"]),  # too long a label to be asked of DNS
        (10, "refused the connection", [f"127.0.0.1:{free_port()}", "db:1"]),
        (10, "stayed silent: timed out after 1 s", [f"127.0.0.1:{silent}", "db:1", "--connect-timeout=1"]),
        (12, "rejected the login", [sshd.address, "db:1", *wrong_key]),
        (11, "tunnelkit trust", [sshd.address, "db:1", *no_hosts]),
        (13, "already in use", [sshd.address, f"{echo.port}:db:1", *sshd.flags]),
        (14, "target 127.0.0.1:", [sshd.address, f"127.0.0.1:{free_port()}", "--check", *sshd.flags]),
        (14, "is prohibited by", [strict.address, echo.address, "--check", *strict.flags]),
        (2, "as in 8500:localhost:8500", [sshd.address, "8500:8500"]),
        (2, "No such option", [sshd.address, "--bogus"]),
    ]
    for code, words, arguments in cases:
        done = tunnelkit("open", *arguments)
        assert (done.returncode, done.stdout, words in done.stderr) == (code, "", True), done.stderr
        assert "Traceback" not in done.stderr and "\x1b" not in done.stderr
    assert "Traceback" in tunnelkit("open", "-vv", *cases[1][2]).stderr


def test_the_demo_needs_no_set_up():
    done = tunnelkit("demo", env={"TUNNELKIT_JUMP": "elsewhere.invalid", "TUNNELKIT_CHECK": "nonsense"})
    assert (done.returncode, done.stderr) == (0, "")
    first, second, routed = re.findall(r"GET (\S+)  ->  200", done.stdout)
    assert "carried on: 128 of 128 MiB intact, after 1 reconnect" in done.stdout
    assert routed == "http://web.internal/" and "by its real name" in done.stdout
    assert first == second and "after 1 reconnect" in done.stdout
    drawn, in_readme = demo_picture.draw(done.stdout), demo_picture.PATH.read_text()
    assert re.sub(r":\d+", "", drawn) == re.sub(r":\d+", "", in_readme), "run `python -m tests.demo_picture`"


def test_version_help_and_completion():
    assert re.fullmatch(r"tunnelkit \d+\.\d+\.\d+\n", tunnelkit("--version").stdout)
    assert "tunnelkit open jumpbox:22 consul:8500" in tunnelkit("open", "--help").stdout
    completing = {"_TUNNELKIT_COMPLETE": "complete_bash", "COMP_WORDS": "tunnelkit open --conn", "COMP_CWORD": "2"}
    assert tunnelkit(env=completing).stdout.split() == ["--connect-timeout", "--connect-retries"]


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], "asyncssh httpx2 rich"),
        (["wait", "127.0.0.1:PORT", "--timeout", "0"], "asyncssh httpx2 rich pydantic_settings"),
        (["open", "-vpPORT", "127.0.0.1", "a:1"], "httpx2 rich"),
    ],
)
def test_only_what_is_needed_is_loaded(arguments, absent):
    code = f"""
import sys, tunnelkit
assert not {{"asyncio", "pydantic", "asyncssh"}} & set(sys.modules)
import tunnelkit_cli.main
try:
    tunnelkit_cli.main.main()
finally:
    print("loaded:", *sorted(set({absent.split()}) & set(sys.modules)))
"""
    arguments = [argument.replace("PORT", str(free_port())) for argument in arguments]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.stdout.endswith("loaded:\n")
