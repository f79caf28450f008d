"""Files that are slow, or cannot be read just now, are not the network's doing and not the end of the tunnel."""

import asyncio
import errno
import fnmatch
import os
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunnelkit
from tests.lab.keys import keygen
from tests.lab.sshd import make_key, public
from tests.lab.target import exchange
from tests.lab.waiting import PATIENCE, until
from tunnelkit.model.patterns import matches
from tunnelkit.runtime import files


@pytest.mark.parametrize(
    ("which", "number"),
    [
        *((which, errno.EMFILE) for which in ("known_hosts", "key", "revoked")),
        *(("known_hosts", number) for number in (errno.ESTALE, errno.EACCES)),
    ],
)
def test_a_file_that_cannot_be_read_just_now_is_retried_and_named(sshd, link, echo, home, monkeypatch, which, number):
    (home / "revoked").touch()
    path = str({"known_hosts": sshd.known_hosts, "key": sshd.key, "revoked": home / "revoked"}[which])

    def read(name, limit, plain=files.read):
        if name == path:
            raise OSError(number, os.strerror(number))
        return plain(name, limit)

    with tunnelkit.open(link.address, echo.address, ssh_option=f"RevokedHostKeys {home}/revoked", **sshd.settings) as t:
        with monkeypatch.context() as patch:
            patch.setattr(files, "read", read)
            link.cut()
            until(lambda: f"Cannot read {path} just now: {os.strerror(number)}" in (t.status().reason or ""))
        assert exchange(t.port) == b"ping"


@pytest.mark.parametrize("spare", [0, 1, 2])
def test_a_program_that_is_briefly_out_of_descriptors_gets_its_tunnel_back(sshd, link, echo, make_agent, stack, spare):
    make_agent(sshd.key)
    code = f"""
import os, resource, time, tunnelkit
tunnel = tunnelkit.start({link.address!r}, {echo.address!r}, **{sshd.settings | {"key": None}!r})
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
os.close(lowest := os.dup(0))
resource.setrlimit(resource.RLIMIT_NOFILE, (lowest - 1 + {spare}, limits[1]))
print(tunnel.port, flush=True)
while not (status := tunnel.status()).reconnects and "Too many open files" not in (status.reason or ""):
    assert status.state != "failed", status
    time.sleep(0.01)
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = stack.enter_context(subprocess.Popen([sys.executable, "-c", code], text=True, **pipes))
    stack.callback(process.kill)
    port = int(process.stdout.readline())
    link.cut()
    assert process.stdout.readline() == "\n"
    assert exchange(port) == b"ping"


@pytest.mark.parametrize("which", ["key", "default key", "known_hosts"])
async def test_a_slow_file_stalls_neither_the_loop_nor_the_connect_timeout(sshd, connect, home, monkeypatch, which):
    (home / ".ssh").mkdir()
    (default := home / ".ssh/id_ed25519").write_text(sshd.key.read_text())
    path = str({"key": sshd.key, "default key": default, "known_hosts": sshd.known_hosts}[which])
    reading, done = threading.Event(), threading.Event()

    def read(name, limit, plain=files.read):
        if name == path:
            reading.set()
            assert done.wait(PATIENCE)
        return plain(name, limit)

    monkeypatch.setattr(files, "read", read)
    more = {"key": None} if which == "default key" else {}
    connecting = asyncio.create_task(connect(sshd, connect_timeout=2, **more))
    await asyncio.to_thread(reading.wait, PATIENCE)
    assert not (await asyncio.wait([connecting], timeout=2.2))[0]
    done.set()
    assert await connecting


async def test_a_krl_is_read_off_the_loop_and_before_any_credential(make_quiz, connect, home, monkeypatch):
    def run(*arguments, plain=subprocess.Popen, **options):
        assert threading.current_thread() is not threading.main_thread()
        return plain(*arguments, **options)

    quiz = make_quiz("secret")
    (home / "host.pub").write_bytes(quiz.host_key.export_public_key())
    keygen("-k", "-f", home / "krl", home / "host.pub")
    monkeypatch.setattr(subprocess, "Popen", run)
    for trust in ({}, {"host_key": None, "on_prompt": pytest.fail}):
        with pytest.raises(tunnelkit.RevokedHostKeyError):
            await connect(quiz, password="secret", ssh_option=f"RevokedHostKeys {home}/krl", **trust)
    assert quiz.heard == []


async def test_a_hundred_thousand_wildcard_lines(sshd, connect, home):
    key = public(make_key(home / "other"))
    lines = [f"*.zone{number}.example,10.{number}.?.* {key}\n" for number in range(100_000)]
    (home / "hosts").write_text("".join(lines) + f"127.*.?.1 {public(sshd.host_key)}\n")
    assert await connect(sshd, known_hosts=home / "hosts")


@given(st.text("ab.", max_size=8), st.text("ab.*?", max_size=8))
def test_patterns_match_as_the_shells_do(name, pattern):
    assert matches(name, [pattern]) == fnmatch.fnmatchcase(name, pattern)
