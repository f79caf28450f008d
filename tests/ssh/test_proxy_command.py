"""ProxyCommands that sign in, start slowly, ask questions or pass a socket back."""

import sys

import pytest

import tunnelkit
from tests.lab import command
from tests.lab.keyboard import CTRL_C, Keyboard
from tests.lab.named import own_folder  # noqa: F401
from tests.lab.programs import need
from tests.lab.ssh import both_get_in, script, write_config
from tests.lab.sshd import make_key, public
from tests.lab.target import exchange
from tests.lab.waiting import eventually, until
from tunnelkit import GatewayError
from tunnelkit.ssh import chain

PASS_SOCKET = """
import socket, sys
connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))
socket.send_fds(socket.socket(fileno=1), [b"x"], [connection.fileno()])
"""


def onward(sshd, key=None):
    """A command that connects its standard streams to the hop."""
    flags = f"-F none -i {key or sshd.key} -oUserKnownHostsFile={sshd.known_hosts}"
    return f"{need('ssh')} {flags} -W $1:$2 ssh://{sshd.address}"


@pytest.fixture
def proxied(sshd, home):
    """The ssh_config for a proxy that first runs these lines."""

    def make(lines, *more, key=None, server=sshd):
        program = script(home / "proxy", f"{lines}\nexec {onward(sshd, key)}")
        return write_config(home, server, f"ProxyCommand {program} %h %p", *more)

    return make


@pytest.mark.parametrize("flags", [[], ["--detach"]], ids=["foreground", "detached"])
def test_its_sign_in_link_is_shown_as_it_comes(proxied, home, flags):
    config = proxied(f"echo Open https://sso.example.com/1 >&2; until [ -e {home}/ok ]; do sleep 0.05; done")
    with command.Running("open", "box", "db:1", "-F", config, "--json", *flags) as running:
        running.wait_for_log("ProxyCommand: Open https://sso.example.com/1")
        (home / "ok").touch()
        assert running.ready()["state"] == "up"
    if not flags:
        assert "sso.example.com" in both_get_in(config)


async def test_a_slow_start_is_waited_for_unless_the_user_has_set_a_limit(proxied, monkeypatch):
    monkeypatch.setattr(chain, "DEFAULT_CONNECT_TIMEOUT", 1.5)
    async with tunnelkit.open("box", ssh_config=proxied("sleep 2")) as tunnel:
        assert tunnel.status().ready
    for limit in ({"connect_timeout": 0.5}, {"ssh_option": "ConnectTimeout=1"}):
        with pytest.raises(GatewayError, match=r"ProxyCommand of .* stayed silent"):
            await tunnelkit.open("box", ssh_config=proxied("sleep 60"), **limit).__aenter__()
    with pytest.raises(GatewayError, match=r"waiting for the ProxyCommand.*login_timeout"):
        await tunnelkit.open("box", ssh_config=proxied("sleep 60"), login_timeout=0.3).__aenter__()


async def test_a_sign_in_that_is_ignored_is_not_started_again(proxied, sshd, link, home):
    lines = f"echo >> {home}/runs; [ $(wc -l < {home}/runs) = 1 ] || {{ echo https://sso.example >&2; sleep 60; }}"
    async with tunnelkit.open("box", port=link.port, ssh_config=proxied(lines), login_timeout=2) as tunnel:
        link.cut()
        with pytest.raises(GatewayError, match="not tried again"):
            await tunnel.wait()
    assert (home / "runs").read_text() == "\n\n"


async def test_one_that_fails_for_want_of_a_network_is_tried_until_it_works(proxied, link, home):
    lines = f"echo >> {home}/runs; case $(wc -l < {home}/runs) in 2|3|4) echo https://a.example: down >&2; exit 1; esac"
    async with tunnelkit.open("box", port=link.port, ssh_config=proxied(lines)) as tunnel:
        link.cut()
        await eventually(lambda: tunnel.status().reconnects)


@pytest.fixture
def asking(make_sshd, home):
    """The ssh_config for a proxy that asks for a passphrase."""
    jump, locked = make_sshd(), make_key(home / "locked", "ed25519", "-N", "open sesame", "-a", "1")
    jump.authorized_keys.write_text(public(locked) + "\n" + public(jump.key))
    return write_config(home, jump, f"ProxyCommand {script(home / 'proxy', 'exec ' + onward(jump, locked))} %h %p")


def test_ssh_lets_it_ask_on_the_terminal(asking):
    with Keyboard(need("ssh"), "-T", "-F", asking, "box", "true") as terminal:
        terminal.answer("passphrase", "open sesame\n")
        assert terminal.wait() == 0


def test_it_may_ask_on_the_terminal_and_still_outlives_ctrl_c(asking, echo):
    program = """
import os, signal, socket
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("got", input("say: "), flush=True)
signal.sigwait([signal.SIGINT])
sock = socket.create_connection(("127.0.0.1", int(os.environ["TUNNEL_DB_PORT"])))
sock.sendall(b"still there")
print(sock.recv(20))
"""
    arguments = ["run", "-F", asking, "box", f"db={echo.address}", "--", sys.executable, "-c", program]
    with Keyboard(command.TUNNELKIT, *arguments) as terminal:
        terminal.answer("passphrase", "open sesame\n")
        terminal.answer("say: ", "hello\n")
        terminal.answer("got hello", CTRL_C)
        assert terminal.wait() == 0 and "still there" in terminal.screen and "sesame" not in terminal.screen


def test_it_may_ask_before_the_tunnel_detaches(asking, echo, home):
    arguments = ["open", "-F", asking, "box", f"{home}/db:{echo.address}", "--detach"]
    with Keyboard(
        "sh", "-c", '"$@"; echo ended $?; read line; echo "got $line"', "-", command.TUNNELKIT, *arguments
    ) as terminal:
        terminal.answer("passphrase", "open sesame\n")
        terminal.answer("ended 0", "more\n")
        assert terminal.wait() == 0 and "got more" in terminal.screen
        assert exchange(home / "db") == b"ping"


def test_ctrl_c_at_its_question_ends_the_command_and_restores_the_terminal(asking):
    with Keyboard(command.TUNNELKIT, "open", "-F", asking, "box", "db:1") as terminal:
        terminal.expect("passphrase")
        until(lambda: terminal.is_at_rest)  # ssh loses a Ctrl-C that comes between its question and its read.
        terminal.type(CTRL_C)
        assert terminal.wait() == 130 and terminal.echoes


def test_it_may_pass_a_socket_back(sshd, home):
    (home / "pass.py").write_text(PASS_SOCKET)
    both_get_in(write_config(home, sshd, f"ProxyCommand {sys.executable} {home}/pass.py %h %p", "ProxyUseFdpass yes"))


async def test_one_that_passes_no_socket_is_named(sshd, connect):
    with pytest.raises(GatewayError, match="passed no socket"):
        await connect(sshd, ssh_option=["ProxyCommand true", "ProxyUseFdpass yes"])


def test_a_windows_user_name_reaches_it_whole(make_quiz, proxied, home):
    async def anyone(say):
        return True

    quiz = make_quiz(approve=anyone).trusted_in(home)
    proxied(f'printf "%s\\n" "$3" >> {home}/users')
    both_get_in(write_config(home, quiz, "User CORP\\ann", f"ProxyCommand {home}/proxy %h %p '%r'"))
    assert (home / "users").read_text().split() == quiz.users == ["CORP\\ann"] * 2
