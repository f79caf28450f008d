"""Who can read the command's health port, and what it keeps to itself."""

import socket

import pytest

from tests.lab.command import Running, tunnelkit
from tests.lab.probe import get
from tests.lab.target import exchange
from tests.lab.waiting import free_port, until
from tunnelkit import errors
from tunnelkit.engine.summaries import summary

TOKEN = "s3cr3t-t0ken"
PATHS = ("/healthz", "/readyz", "/status", "/metrics")


@pytest.fixture
def sidecar(stack, home):
    """Start `up` with a health port on `address`, and wait until /readyz gives this `cause`."""

    def start(gateway, *flags, cause, address="127.0.0.1"):
        port = free_port()
        env = {"TUNNELKIT_GATEWAY": gateway, "TUNNELKIT_TARGETS": f"{free_port()}:db:1"}
        flags = ("--health", f"{address}:{port}", "--connect-retries", "forever", *flags)
        process = stack.enter_context(Running("up", *flags, env=env, cwd=home))
        until(lambda: (answer := get(port))[0] == 503 and cause in answer[1], f"{cause!r} from /readyz")
        return process, port

    return start


def everything(port):
    return "".join(get(port, path)[1] for path in PATHS)


def code_for(port, host, path="/status"):
    return int(exchange(port, f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()).split()[1])


@pytest.mark.parametrize("gateways", ["me@gw", "me@gw,me@other"])
def test_what_a_proxy_command_printed_is_only_in_the_log(sidecar, gateways):
    process, port = sidecar(gateways, "-o", f"ProxyCommand=sh -c 'echo {TOKEN} >&2; exit 1'", cause="ProxyCommand")
    process.wait_for_log(TOKEN)
    assert TOKEN not in everything(port)


def test_what_a_server_said_is_only_in_the_log(sidecar, home):
    reason = TOKEN.encode()
    disconnect = b"\x01" + (2).to_bytes(4) + len(reason).to_bytes(4) + reason + bytes(4)
    packet = (len(disconnect) + 11).to_bytes(4) + b"\x0a" + disconnect + bytes(10)
    (home / "said").write_bytes(b"SSH-2.0-test\r\n" + packet)
    server = f"ProxyCommand=sh -c 'cat {home}/said; cat >/dev/null'"
    process, port = sidecar("me@gw", "-o", server, cause="connection to the gateway failed")
    process.wait_for_log(TOKEN)
    assert TOKEN not in everything(port)


def test_no_kind_of_error_is_quoted():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.TunnelError)]
    causes = {OSError(111, TOKEN): "refused", socket.gaierror(-2, TOKEN): "DNS", TimeoutError(TOKEN): "timed out"}
    for kind in kinds:
        for cause, words in causes.items():
            error = kind(TOKEN)
            error.__cause__ = cause
            assert words in summary(error) and TOKEN not in summary(error)


def test_a_web_page_cannot_read_a_port_on_loopback(sidecar):
    _, port = sidecar(f"me@127.0.0.1:{free_port()}", cause="refused")
    for host in ("rebind.example", f"rebind.example:{port}", "localhost.example", "127.0.0.1.example", "[::1"):
        assert [code_for(port, host, path) for path in PATHS] == [403] * 4
    for host in ("localhost", f"LOCALHOST.:{port}", f"127.0.0.1:{port}", f"[::1]:{port}"):
        assert code_for(port, host) == 200
    assert exchange(port, b"GET /healthz HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 200")
    assert "refused" in tunnelkit("wait", port, "--timeout", "0").stderr


def test_a_port_on_other_addresses_answers_to_any_name(sidecar):
    _, port = sidecar(f"me@127.0.0.1:{free_port()}", cause="refused", address="0.0.0.0")
    assert code_for(port, "tunnelkit:9090") == 200
