import asyncio
import itertools
import subprocess
import sys

import pytest

from tests.lab.command import TUNNELKIT, Running, tunnelkit
from tests.lab.waiting import free_port
from tunnelkit import SettingsError, TunnelError
from tunnelkit_cli import wait as command
from tunnelkit_cli.wait import wait

OK, UNREADY = b"200 OK\r\n\r\n", b"503 No\r\n\r\nThe link\x1b is down.\n"


@pytest.fixture
def make_server(make_target):
    """Gives these answers in turn, and the last one from then on. `asked` has the paths."""

    def make(*answers):
        script, asked = itertools.chain(answers, itertools.repeat(answers[-1])), []

        async def handle(reader, writer):
            asked.append((await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
            writer.write(b"HTTP/1.0 " + next(script))

        server = make_target(handle)
        server.asked = asked
        return server

    return make


def test_it_asks_until_ready(make_server):
    server = make_server(UNREADY, b"nonsense", OK)
    wait(server.address)
    assert server.asked == ["/readyz"] * 3


@pytest.mark.parametrize(
    "spelling, path",
    [
        ("http://127.0.0.1:{}/", "/readyz"),
        ("http://127.0.0.1:{}/healthz?a=b", "/healthz?a=b"),
        ("localhost:{}", "/readyz"),
        (":{}", "/readyz"),
        ("{}", "/readyz"),
    ],
)
def test_spellings_of_a_server(make_server, monkeypatch, spelling, path):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    server = make_server(OK)
    wait(spelling.format(server.port))
    assert server.asked == [path]


@pytest.mark.parametrize("spelling", ["{}", ":{}", "0.0.0.0:{}"])
def test_the_default_is_the_health_variable(make_server, monkeypatch, spelling):
    server = make_server(OK)
    monkeypatch.setenv("TUNNELKIT_HEALTH", spelling.format(server.port))
    wait()
    assert server.asked == ["/readyz"]


def test_giving_up_exits_1_with_the_reason(make_server):
    server = make_server(UNREADY)
    done = tunnelkit("wait", server.address, "--timeout", "0")
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "error: Not ready. The link  is down.\n")
    assert len(server.asked) == 1


def test_another_kind_of_server_or_none(make_server):
    with pytest.raises(TunnelError, match="answered 302"):
        wait(make_server(b"302 Found\r\nLocation: /\r\n\r\n<html>").address, "0")
    with pytest.raises(TunnelError, match=r"after 0\.2 s.*does not answer: Connection refused") as caught:
        wait(f"http://ci:hunter2@127.0.0.1:{free_port()}", "200ms")
    assert "hunter2" not in str(caught.value)


def test_an_answer_that_trickles_cannot_outlast_the_timeout(make_target, monkeypatch):
    async def trickle(reader, writer):
        while True:
            writer.write(b"H")
            await asyncio.sleep(0.01)

    monkeypatch.setattr(command, "_LEAST_PATIENCE", 0.2)
    with pytest.raises(TunnelError, match="timed out"):
        wait(make_target(trickle).address, "0")


@pytest.mark.parametrize(
    "what, timeout",
    [
        *[(what, "0") for what in ("", "ftp://a:1", "http://", "http://:1", "a:b", "a:0", "99999", "http://[", "../x")],
        ("http://127.0.0.1:1/a b", "0"),
        ("db", "soon"),
    ],
)
def test_bad_usage_fails_at_once(what, timeout):
    with pytest.raises(SettingsError):
        wait(what, timeout)


def test_named_tunnels(sshd, link, echo):
    for what, reason in [("db", "db is not running"), (None, "No named tunnel")]:
        with pytest.raises(TunnelError, match=reason):
            wait(what, "0")
    with Running("open", link.address, echo.address, "--name", "db", *sshd.flags) as process:
        wait("db")  # it has not even started yet
        wait(None, "0")
        link.take_down()
        process.wait_for_log("Reconnecting")
        for what in ("@db", None):
            with pytest.raises(TunnelError, match="db: The tunnel is reconnecting"):
                wait(what, "0")
        link.restore()
        wait("db")


def test_a_health_check_loads_nothing_heavy(make_server):
    arguments = [sys.executable, "-X", "importtime", TUNNELKIT, "wait", make_server(OK).address]
    report = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    loaded = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "http.client" in loaded
    assert not loaded & {"asyncssh", "cryptography", "uvloop", "anyio", "prometheus_client", "h11", "httpx2", "rich"}
