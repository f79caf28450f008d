"""Tunnels from tunnelkit.toml, and SOCKS and reverse forwards from the file and from flags."""

import json
import socket
import struct
from pathlib import Path

import tunnelkit
from tests.lab.command import Running
from tests.lab.named import close_tunnel, files_of
from tests.lab.target import dial, exchange
from tests.lab.waiting import free_port
from tunnelkit.named import registry
from tunnelkit.named.state import known_identities


def through_socks(proxy, port):
    with dial(proxy) as sock, sock.makefile("rb") as replies:
        sock.sendall(b"\5\1\0")
        replies.read(2)
        sock.sendall(b"\5\1\0\1" + socket.inet_aton("127.0.0.1") + struct.pack("!H", port))
        replies.read(10)
        sock.sendall(b"ping")
        return replies.read(4)


def check_all_three_kinds(status, echo):
    ports = {forward["kind"]: forward["port"] for forward in status["forwards"]}
    assert exchange(ports["local"]) == exchange(ports["reverse"]) == through_socks(ports["socks"], echo.port) == b"ping"


def test_forwards_of_each_kind_from_flags(sshd, echo, cli):
    forwards = ["-L", echo.address, "-R", f"{free_port()}:{echo.address}", "-D", free_port()]
    check_all_three_kinds(
        json.loads(cli("open", sshd.address, *sshd.flags, *forwards, "--detach", "--json").stdout), echo
    )


async def test_one_failing_tunnel_does_not_stop_the_others(write_file, echo):
    write_file(
        bad={"gateway": f"me@127.0.0.1:{free_port()}"},
        all={"targets": [echo.address], "reverse": [f"127.0.0.1:0:{echo.address}"], "socks": [0]},
        db={"targets": echo.address},
    )
    with Running("up", "--json") as process:
        ready = {status["name"]: status for status in (process.ready(), process.ready())}
        process.wait_for_log("[bad] error:")
        check_all_three_kinds(ready["all"], echo)
        await close_tunnel("all")
        assert exchange(ready["db"]["forwards"][0]["port"]) == b"ping"
        assert "refused" in Path(files_of("bad").path("log")).read_text()
        assert "refused" not in Path(files_of("db").path("log")).read_text()
        await close_tunnel("db")
        assert process.wait() == 10


async def test_up_detach_starts_those_that_are_named_and_may_be_repeated(write_file, echo, home, cli):
    good = {"targets": [echo.address]}
    write_file(bad={"gateway": f"me@127.0.0.1:{free_port()}"}, db=good, other=good | {"password": "${NOT_SET}"})
    file = (home / "tunnelkit.toml").rename(home / "ops.toml")
    first = cli("up", "bad", "db", "-f", file, "--detach", "--json")
    again = cli("open", "@db", "-f", file, "--detach", "--json")
    assert (first.returncode, again.returncode) == (10, 0)
    assert json.loads(first.stdout) | {"links": []} == json.loads(again.stdout) | {"links": []}
    assert [status.name for status in registry.statuses()] == ["db"]


def test_an_invalid_file_starts_nothing(write_file, link, echo, cli):
    write_file(db={"gateway": link.address, "targets": [echo.address]}, web={"conect_timeout": 1})
    done = cli("up", "db", "--detach")
    assert (done.returncode, "Did you mean connect_timeout?" in done.stderr) == (2, True)
    assert (link.accepted, known_identities()) == (0, [])


def test_the_library_opens_an_entry(write_file, echo):
    write_file(db={"targets": [f"db={echo.address}"]})
    with tunnelkit.open("@db", f"more={echo.address}") as tunnel:
        assert exchange(tunnel["db"].port) == exchange(tunnel["more"].port) == b"ping"
        assert tunnel.status().name == "db"
