"""The branches for systems other than Linux, as far as Linux can stand in for them."""

import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tunnelkit
from tests.lab.programs import ROOT, need
from tests.lab.target import dial
from tests.lab.waiting import until
from tunnelkit.relay import relay
from tunnelkit.runtime import sockets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux stands in for the others here")


@pytest.fixture
def pretend(monkeypatch):
    return lambda platform: monkeypatch.setattr(sockets, "sys", SimpleNamespace(platform=platform, byteorder="little"))


def test_macos_is_asked_for_so_nwrite(pretend):
    pretend("darwin")
    options = {(socket.SOL_SOCKET, 0x1024): 700}
    assert sockets.unsent(SimpleNamespace(family=socket.AF_INET, getsockopt=lambda *key: options[key])) == 700


def test_freebsd_is_asked_for_fionwrite(pretend, monkeypatch):
    pretend("freebsd14")
    fionwrite = 0x40000000 | 4 << 16 | ord("f") << 8 | 119
    answers = {fionwrite: (700).to_bytes(4, "little")}
    monkeypatch.setattr(sockets, "fcntl", SimpleNamespace(ioctl=lambda sock, request, _: answers[request]))
    assert sockets.unsent(SimpleNamespace(family=socket.AF_INET)) == 700


def test_where_an_eof_cannot_be_seen_behind_data_the_data_counts_as_a_finished_upload(pretend):
    pretend("darwin")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        assert not sockets.has_hung_up(ours)
        theirs.send(b"unread")
        assert sockets.has_hung_up(ours)


def test_where_the_kernel_does_not_say_what_it_holds_a_whole_reply_is_not_reset(sshd, make_target, monkeypatch):
    monkeypatch.setattr(sockets, "TELLS_UNSENT", False)
    monkeypatch.setattr(relay, "_BLIND_WAIT", 600)
    body = bytes(200_000)

    async def serve(reader, writer):
        writer.write(body)

    with tunnelkit.open(sshd.address, make_target(serve).address, **sshd.settings) as tunnel:
        client = dial(tunnel.port)
        until(lambda: tunnel.status().bytes_received == len(body))
    with client, client.makefile("rb") as reply:
        assert reply.read() == body


def test_the_workflow_passes_actionlint():
    done = subprocess.run([need("actionlint"), ROOT / ".github/workflows/tests.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
