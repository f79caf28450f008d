"""Commands and programs that use a running tunnel's link."""

import asyncio
import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys

import anyio
import pytest

import tunnelkit as library
from tests.lab.command import TUNNELKIT, tunnelkit
from tests.lab.consul import Agent
from tests.lab.fleet import FakeFleet
from tests.lab.named import close_tunnel, status_of
from tests.lab.programs import need
from tests.lab.sshd import make_key, public
from tests.lab.target import deaf, dial, endless, exchange
from tests.lab.waiting import PATIENCE, eventually, free_port, until
from tunnelkit import GatewayError, SettingsError, TargetError, TunnelError


def test_a_day_of_work_takes_one_login(make_sshd, echo, make_target, write_file, cli, stack, home):
    sshd = make_sshd()
    agent = stack.enter_context(Agent(home))
    fleet = make_target(FakeFleet().serve, home / "fleet.sock")
    entry = {"gateway": sshd.address, **sshd.settings, "targets": [f"db={echo.address}"]}
    write_file(work=entry)
    first = stack.enter_context(dial(json.loads(cli("up", "--detach", "--json").stdout)["forwards"][0]["port"]))

    def output(*arguments):
        done = cli(*arguments)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    assert output("add", "work", f"cache={echo.address}").startswith("cache  127.0.0.1:")
    write_file(work=entry | {"targets": [f"db={echo.address}", f"cache={echo.address}", f"consul={agent.address}"]})
    assert "work: added consul" in output("reload")
    assert exchange(output("run", "@work", "--", "echo", "{cache.port}").strip()) == b"ping"
    assert output("remote", "@work", "--", "echo", "a  b") == "a  b\n"
    output("consul", "--via", "@work", "--addr", agent.address, "kv", "put", "a", "1")
    assert output("consul", "--via", "@work", "--addr", agent.address, "kv", "get", "a").strip() == "1"
    assert output("fleet", "--tunnel", "@work", "--endpoint", f"unix://{fleet.path}", "units").startswith("UNIT")
    assert "All is well" in output("doctor", "@work")
    assert tunnelkit("connect", "@work", echo.address, input="ping").stdout == "ping"
    with library.attach("work") as tunnel:
        assert exchange(tunnel["db"].port) == tunnel.remote("cat", input="ping").stdout == b"ping"
        lent = tunnel.forward(f"mine={echo.address}")
        assert exchange(lent.port) == b"ping" and "kept" not in output("reload") and exchange(lent.port) == b"ping"
    assert tunnel.status().state == "closed"
    until(lambda: "mine" not in output("status", "work"))

    first.sendall(b"still")
    assert (first.recv(5), sshd.count("Accepted publickey")) == (b"still", 1)


async def test_a_borrowed_stream_keeps_half_close_and_errors(background, make_target, echo):
    async def digest(reader, writer):
        writer.write(hashlib.sha256(await reader.read()).digest())

    async def speaks_first(reader, writer):
        writer.write_eof()
        heard.append(await reader.read())

    heard, data = [], os.urandom(3 << 20)
    await background()
    async with library.attach("@db") as tunnel:
        async with await tunnel.connect(make_target(digest).address) as stream:
            await stream.send(data)
            await stream.send_eof()
            assert [chunk async for chunk in stream] == [hashlib.sha256(data).digest()]
        with pytest.raises(TargetError) as caught:
            await tunnel.connect(f"127.0.0.1:{free_port()}")
        assert caught.value.reason == "refused"
        async with await tunnel.open_remote("echo err >&2; sleep 0.05; cat; exit 3") as command:
            await command.send(b"out")
            await command.send_eof()
            assert ([chunk async for chunk in command], await command.wait(), command.stderr) == ([b"out"], 3, b"err\n")
        await eventually(lambda: tunnel.status().connections_total == 2 and not tunnel.status().connections)

        stream = await tunnel.connect(make_target(speaks_first).address)
        assert [chunk async for chunk in stream] == []
        await stream.send(data)  # Leaving the block passes it on.
    await eventually(lambda: heard == [data])
    with pytest.raises(GatewayError, match="closed"):
        await tunnel.connect(echo.address)
    assert (await status_of("db")).state == "up"


async def test_a_borrowed_stream_holds_back_whichever_side_is_ahead(background, make_target):
    await background(window_budget="1M", drain=0)
    async with library.attach("db") as tunnel:
        await tunnel.connect(make_target(endless).address)
        upload = await tunnel.connect(make_target(deaf).address)
        sending = asyncio.create_task(upload.send(bytes(64 << 20)))
        before, moved = None, (0, 0)
        while moved != before or not all(moved):
            await asyncio.sleep(0.2)
            status = await status_of("db")
            before, moved = moved, (status.bytes_sent, status.bytes_received)
        assert max(moved) < 32 << 20 and not sending.done()
        with pytest.raises(library.UndeliveredError):
            await close_tunnel("db")
        with pytest.raises(GatewayError):
            await sending
        await tunnel.wait()


@pytest.mark.parametrize("lost", ["the link", "the process"])
async def test_a_cut_is_an_error(background, link, echo, lost):
    status = await background(gateway=link.address)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([TUNNELKIT, "connect", "@db", echo.address], bufsize=0, **pipes) as process:
        process.stdin.write(b"x")
        assert process.stdout.read(1) == b"x"
        async with library.attach("db") as tunnel:
            stream, command = await tunnel.connect(echo.address), await tunnel.open_remote("cat")
            link.take_down() if lost == "the link" else os.kill(status.pid, signal.SIGKILL)
            for call in (stream.receive, command.wait):
                with pytest.raises(GatewayError, match="cut short") as caught:
                    await call()
                assert isinstance(caught.value, anyio.BrokenResourceError) and str(caught.value).count("cut short") == 1
        assert process.wait(PATIENCE) == 10 and b"cut short" in process.stderr.read()


async def test_leaving_a_tunnel_that_was_killed_tells_of_what_may_be_lost(background, echo):
    status = await background()
    with pytest.raises(library.UndeliveredError, match="ended without closing"):
        async with library.attach("db") as tunnel:
            async with await tunnel.connect(echo.address) as stream:
                os.kill(status.pid, signal.SIGSTOP)
                await stream.send(b"never read")
            os.kill(status.pid, signal.SIGKILL)


async def test_waiting_for_a_tunnel_that_is_killed_raises(background):
    status = await background()
    async with library.attach("db") as tunnel:
        os.kill(status.pid, signal.SIGKILL)
        with pytest.raises(GatewayError, match="has ended"):
            await tunnel.wait()


@pytest.mark.parametrize(("ending", "code"), [("kill -KILL {pid}", 125), ("{tunnelkit} close db", 0)])
async def test_run_fails_if_its_tunnel_was_killed_but_not_if_it_was_closed(background, ending, code):
    script = ending.format(pid=(await background()).pid, tunnelkit=TUNNELKIT)
    done = await asyncio.to_thread(tunnelkit, "run", "@db", "--", "sh", "-c", script)
    assert (done.returncode, "ended without closing" in done.stderr) == (code, bool(code))


def test_flags_that_differ_mean_a_login_of_our_own(sshd, link, echo, write_file, cli, home):
    write_file(db={"gateway": link.address, "targets": [f"db={echo.address}"]})
    assert cli("up", "--detach").returncode == 0
    (home / "hosts").write_text(sshd.known_hosts.read_text())
    cases = [
        (["-i", sshd.key], 0),
        (["--connect-timeout", "5"], 0),
        (["--known-hosts", "hosts"], 1),
        (["--no-forward-agent"], 1),
    ]
    for command in ("remote", "run"):
        for flags, logins in cases:
            before = link.accepted
            assert (cli(command, "@db", *flags, "--", "echo", "ran").stdout, link.accepted - before) == (
                "ran\n",
                logins,
            )
    assert "rejected the login" in cli("remote", "@db", "-i", make_key(home / "other"), "--", "true").stderr


def test_another_projects_tunnel_is_used_only_where_there_is_no_file_and_never_unsaid(
    link, echo, write_file, cli, home, monkeypatch
):
    write_file(db={"gateway": link.address, "targets": [f"db={echo.address}"]})
    assert cli("up", "--detach").returncode == 0
    (home / "b").mkdir()
    monkeypatch.chdir(home / "b")
    for arguments in (["remote", "@db", "--", "true"], ["run", "@db", "--", "true"], ["env", "db"]):
        done = cli(*arguments)
        assert (done.returncode, f"from {home}/tunnelkit.toml" in done.stderr, link.accepted) == (0, True, 1)

    (home / "b/tunnelkit.toml").write_text((home / "tunnelkit.toml").read_text())
    assert (cli("remote", "@db", "--", "true").stderr, link.accepted) == ("", 2)
    assert "has not been started" in cli("reload", "db").stderr
    with pytest.raises(SettingsError, match="has not been started"), library.attach("db"):
        pass


def test_an_entry_that_has_changed_is_not_the_running_tunnel(sshd, link, echo, write_file, cli):
    write_file(db={"gateway": link.address, "targets": [f"db={echo.address}"]})
    assert cli("up", "--detach").returncode == 0
    write_file(db={"targets": [f"db={echo.address}"]})
    done = cli("remote", "@db", "--", "sh", "-c", "echo ${SSH_CONNECTION##* }")
    assert (done.stdout, "Logging in separately" in done.stderr, link.accepted) == (f"{sshd.port}\n", True, 1)
    for arguments, code in ((["run", "@db", "--", "true"], 125), (["env", "db"], 2)):
        done = cli(*arguments)
        assert (done.returncode, done.stdout, "`tunnelkit reload db`" in done.stderr) == (code, "", True)
    with pytest.raises(SettingsError, match=r"differs from its entry.*gateway"), library.attach("db"):
        pass
    assert cli("reload").returncode == cli("run", "@db", "--", "true").returncode == 0


def test_attach_never_logs_in(write_file, echo, cli):
    write_file(db={"targets": [echo.address]})
    with pytest.raises(SettingsError, match="tunnelkit up db"), library.attach("db"):
        pass
    assert cli("run", "@db", "--", "true").returncode == 0
    with pytest.raises(TunnelError, match="not running"), library.attach("db"):
        pass


def test_git_clones_through_connect(sshd, make_sshd, home):
    origin, git = make_sshd(), [need("git"), "-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    (home / "origin").mkdir()
    (home / "origin/data").write_bytes(data := os.urandom(1 << 20))
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "One"]):
        subprocess.run([*git, *arguments], cwd=home / "origin", check=True)
    proxy = shlex.join([TUNNELKIT, "connect", sshd.address, *sshd.flags, "%h:%p"])
    (home / "hosts").write_text(f"origin {public(origin.host_key)}\n")
    ssh = [need("ssh"), "-F", "none", "-i", str(origin.key), "-o", f"UserKnownHostsFile={home}/hosts"]
    ssh += ["-o", "HostKeyAlias=origin", "-o", f"ProxyCommand={proxy}"]
    clone = [
        *git,
        "-c",
        f"core.sshCommand={shlex.join(ssh)}",
        "clone",
        "-q",
        f"ssh://{origin.address}{home}/origin",
        "copy",
    ]
    done = subprocess.run(clone, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr, (home / "copy/data").read_bytes() == data) == (0, "", True)


def test_connect_ends_with_its_target_and_says_a_refusal_once(sshd, make_target, cli):
    async def speaks_first(reader, writer):
        writer.write(b"bye")
        writer.write_eof()
        heard.append(await reader.read())

    heard = []
    command = [TUNNELKIT, "connect", sshd.address, make_target(speaks_first).address, *sshd.flags]
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"hi")
        assert (process.stdout.read(), process.wait(PATIENCE)) == (b"bye", 0)  # Its stdin is still open.
    until(lambda: heard == [b"hi"])
    done = cli("connect", sshd.address, f"127.0.0.1:{free_port()}", *sshd.flags)
    assert (done.returncode, done.stdout, done.stderr.count("refused")) == (14, "", 1)


def test_a_borrower_loads_no_ssh_library():
    code = "import sys, tunnelkit.run.stdio, tunnelkit.run.command; sys.exit('asyncssh' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("whose", ["its own", "the running tunnel's"])
def test_with_resume_connect_outlives_its_link(link, echo, write_file, cli, whose):
    write_file(db={"gateway": link.address, "resume": whose != "its own"})
    assert cli("up", "--detach").returncode == 0
    command = [TUNNELKIT, "connect", "@db", echo.address, "--resume"]
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"x")
        assert (process.stdout.read(1), link.accepted) == (b"x", 2 if whose == "its own" else 1)
        link.cut()
        assert (process.communicate(b"more", PATIENCE)[0], process.returncode) == (b"more", 0)
    cli("close", "db")
