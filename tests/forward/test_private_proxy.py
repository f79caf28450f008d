"""Who may use a proxy: `proxy_password` on a `-D` port, and the port that `run --proxy` adds for its command."""

import base64
import hashlib
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import tunnelkit
from tests.lab.command import Running
from tests.lab.command import tunnelkit as command
from tests.lab.programs import need
from tests.lab.target import dial, read_all, web
from tests.lab.waiting import free_port
from tunnelkit.forward.direct import ThisMachine
from tunnelkit.model.routes import Routes
from tunnelkit.runtime import hosts
from tunnelkit.testing import Gateway

PASSWORD = "s3:cr@t é"
TELL_AND_WAIT = """
import json, os, signal, sys
print(json.dumps([dict(os.environ), sys.argv]), flush=True)
signal.pause()
"""


def curl(*arguments):
    words = [need("curl"), "-sSf", "--noproxy", "", *arguments]
    return subprocess.run(words, capture_output=True, text=True, timeout=30).stdout


@pytest.fixture
def run_proxy(stack):
    """Start `run --proxy` with a command that waits. Gives its variables and arguments, and the running process."""

    def start(*arguments, words=()):
        running = Running("run", "--proxy", "-vv", *arguments, "--", sys.executable, "-c", TELL_AND_WAIT, *words)
        stack.enter_context(running)
        stack.callback(running.wait)
        stack.callback(running.terminate)
        return *running.ready(), running

    return start


def test_a_port_with_a_password_serves_only_those_who_give_it(sshd, make_target, caplog):
    server = make_target(web)
    url = f"http://{server.address}/"
    with tunnelkit.open(sshd.address, socks=0, proxy_password=PASSWORD, **sshd.settings) as tunnel:
        ways = [["-x", f"socks5h://{tunnel.address}"], ["-x", tunnel.address], ["-px", tunnel.address]]
        for way in [*ways, ["-x", f"socks4a://{tunnel.address}"]]:
            for login in ([], ["-U", "me:wrong"], ["-U", "me:"], ["-U", f"me:{PASSWORD}x"]):
                assert curl(*way, *login, url) == ""
        assert curl("-x", f"socks4a://{tunnel.address}", "-U", f"{PASSWORD}:{PASSWORD}", url) == ""
        assert server.total == 0
        refused = tunnel.status().errors
        for way in [*ways, ["--proxy-anyauth", "-px", tunnel.address]]:
            assert curl(*way, "-U", f"anybody:{PASSWORD}", url) == "hello"
        assert tunnel.status().errors == refused  # Being asked for the password is no failure.
        assert PASSWORD not in f"{tunnel.status()} {tunnel} {caplog.text}"


@pytest.mark.parametrize("header", [b"Basic", b"Basic !", b"Basic a b", b"Bearer " + base64.b64encode(b"a:pw")])
def test_a_malformed_login_is_asked_for_again(sshd, header):
    with tunnelkit.open(sshd.address, socks=0, proxy_password="pw", **sshd.settings) as tunnel:
        with dial(tunnel.address) as sock:
            sock.sendall(b"CONNECT localhost:1 HTTP/1.1\r\nProxy-Authorization: %b\r\n\r\n" % header)
            assert read_all(sock).startswith(b"HTTP/1.1 407 ")


@pytest.mark.parametrize("password", ["", "x" * 256])
def test_a_password_that_cannot_be_asked_for_is_refused(password):
    with pytest.raises(tunnelkit.SettingsError, match="from 1 to 255 bytes"):
        tunnelkit.TunnelSettings(proxy_password=password)


@pytest.mark.parametrize("is_lent", [False, True])
def test_the_added_port_has_a_password_that_only_the_variables_hold(make_target, run_proxy, stack, home, is_lent):
    gateway = stack.enter_context(Gateway({"api.internal:80": make_target(web).address}))
    entry = {"gateway": gateway.address, **gateway.settings}
    file = home / "tunnelkit.toml"
    file.write_text("version = 1\n[tunnels.work]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in entry.items()))
    if is_lent:
        lender = stack.enter_context(Running("up", "-f", file, "--json", "-vv"))
        lender.ready()
    variables, arguments, running = run_proxy("@work", "-f", file, "-e", "S={socks.url}", words=["{socks.url}"])
    proxy = urlsplit(variables["https_proxy"])
    address = f"{proxy.hostname}:{proxy.port}"
    for url in (variables["https_proxy"], variables["S"]):
        assert curl("-x", url, "http://api.internal/") == "hello"
    for scheme in ("http", "socks5h", "socks4a"):
        assert curl("-x", f"{scheme}://{address}", "http://api.internal/") == ""

    assert arguments[1] == f"socks5h://{address}" and len(proxy.password) >= 32
    seen = [running.log, *(path.read_text() for path in Path(home).rglob("*") if path.is_file())]
    if is_lent:
        seen += [lender.log, command("status", "work", "--json", cwd=home).stdout]
        assert address in seen[-1]
    assert proxy.password not in "".join(seen)


@pytest.mark.parametrize("own", [[], ["-D", "0"]])
def test_the_proxys_variables(sshd, make_target, run_proxy, monkeypatch, own):
    monkeypatch.setenv("NO_PROXY", "example.invalid")
    server = make_target(web)
    variables, arguments, _ = run_proxy(
        sshd.address, f"web={server.address}", *sshd.flags, *own, words=["{socks.http_url}", "{web.address}"]
    )
    (url,) = {variables[case(f"{name}_proxy")] for name in ("http", "https", "all") for case in (str.lower, str.upper)}
    assert url.startswith("http://tunnelkit:")
    assert variables["no_proxy"] == variables["NO_PROXY"] == f"example.invalid,localhost,127.0.0.1,{arguments[2]}"
    assert curl("-x", arguments[1], f"http://{server.address}/") == ("hello" if own else "")  # `-D` asks for none.


def test_loopback_stays_on_this_machine(make_sshd, make_target, echo, run_proxy):
    sshd = make_sshd("AllowTcpForwarding no")  # So whatever is reached was not reached through the gateway.
    port = make_target(web).port
    proxy = run_proxy(sshd.address, *sshd.flags)[0]["http_proxy"]
    for host in ("localhost", "LOCALHOST.", "app.localhost", "127.0.0.1", "127.1", "0.0.0.0", "[::ffff:127.0.0.1]"):
        for url in (proxy, proxy.replace("http", "socks5h")):
            assert curl("-x", url, f"http://{host}:{port}/") == "hello", host

    def connect(port):
        sock = dial(urlsplit(proxy).port)
        login = base64.b64encode(f"me:{urlsplit(proxy).password}".encode())
        sock.sendall(b"CONNECT localhost:%d HTTP/1.1\r\nProxy-Authorization: Basic %b\r\n\r\n" % (port, login))
        return sock

    with connect(free_port()) as sock:
        assert b"502 Bad Gateway: This machine cannot connect" in read_all(sock)
    data = hashlib.shake_128().digest(8 << 20)
    with connect(echo.port) as sock, ThreadPoolExecutor() as pool:
        answer = pool.submit(read_all, sock)
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        assert answer.result().partition(b"\r\n\r\n")[2] == data


def test_a_name_that_the_hosts_file_gives_to_loopback_is_this_machine(home, monkeypatch):
    (home / "hosts").write_text("127.0.1.1 Laptop app.test # db\n::1\tip6-localhost\n10.0.0.5 db\n0.0.0.0 ads\nodd\n")
    monkeypatch.setattr(hosts, "HOSTS_FILE", home / "hosts")
    names = ["laptop", "App.Test.", "ip6-localhost", "127.9.9.9", "::1", "db", "ads", "10.0.0.5", "notlocalhost"]
    assert list(filter(ThisMachine(Routes([])).loopback_for, names)) == names[:5]
    assert list(filter(ThisMachine(Routes(["*", "*.test"])).loopback_for, names[:2])) == ["laptop"]
