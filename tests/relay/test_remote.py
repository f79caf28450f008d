import asyncio
from pathlib import Path

import anyio
import pytest

import tunnelkit
from tests.lab.manual import blocks
from tests.lab.waiting import eventually
from tunnelkit import GatewayError, SettingsError, TargetError


async def test_status_and_both_outputs_come_back(tunnel):
    done = await tunnel.remote("cat; echo err >&2; exit 3", input=b"\xff\0in")
    assert (done.exit_status, done.stdout, done.stderr) == (3, b"\xff\0in", b"err\n")
    assert (await tunnel.remote("kill -TERM $$")).exit_status == 128 + 15


async def test_a_list_reaches_the_command_as_it_is(tunnel):
    words = ["a b", "$HOME", "`id`;", "it's", "", "*", "é\n", Path("/p q"), b"\xff", 5]
    done = await tunnel.remote(["printf", "%s|", *words])
    assert done.stdout == "a b|$HOME|`id`;|it's||*|é\n|/p q|".encode() + b"\xff|5|"
    for no_program in (["A=1", "true"], ["-c"]):
        assert (await tunnel.remote(no_program)).exit_status == 127


@pytest.mark.parametrize("command", ["", [], "a\0b", "x" * 200_000, "\ud800"], ids=range(5))
async def test_an_impossible_command_is_refused(tunnel, command):
    with pytest.raises(SettingsError):
        await tunnel.remote(command)


async def test_large_input_and_output_do_not_deadlock(tunnel):
    data = bytes(range(256)) * 30_000
    assert (await tunnel.remote("cat", input=data)).stdout == data
    assert (await tunnel.remote("cat >&2", input=data)).stderr == data
    assert (await tunnel.remote("true", input=data)).exit_status == 0


async def test_endless_output_stops_at_max_output_and_spares_the_link(tunnel):
    with pytest.raises(SettingsError, match="max_output"):
        await tunnel.remote("yes", max_output=100_000)
    assert (await tunnel.remote("true")).exit_status == 0
    assert (tunnel.status().reconnects, tunnel.status().connections) == (0, 0)


async def test_open_remote_is_a_stream_with_a_status(tunnel):
    async with await tunnel.open_remote("cat; echo bye >&2; exit 4") as stream:
        await stream.send(b"no newline")
        assert await stream.receive() == b"no newline"
        await stream.send_eof()
        with pytest.raises(anyio.EndOfStream):
            await stream.receive()
        assert (await stream.wait(), stream.stderr) == (4, b"bye\n")


async def test_a_lost_link_is_an_error_and_the_command_is_not_run_again(tunnel, link, home):
    running = asyncio.create_task(tunnel.remote(f"echo ran >>{home}/runs; while echo .; do sleep 0.05; done"))
    await eventually(lambda: (home / "runs").exists() and (home / "runs").read_text())
    link.cut()
    with pytest.raises(GatewayError):
        await running
    assert (await tunnel.remote(f"cat {home}/runs")).stdout == b"ran\n"


async def test_closing_the_tunnel_ends_a_waiting_call(tunnel):
    running = asyncio.create_task(tunnel.remote("while echo .; do sleep 0.05; done"))
    await eventually(lambda: tunnel.status().bytes_received)
    await tunnel.aclose()
    with pytest.raises(GatewayError, match="closed"):
        await running


async def test_commands_queue_under_max_sessions_and_a_cancelled_one_holds_no_place(make_sshd):
    server = make_sshd("MaxSessions 1")
    async with tunnelkit.open(server.address, **server.settings) as tunnel:
        async with await tunnel.open_remote("cat"):
            waiting = [asyncio.create_task(tunnel.remote(["echo", number])) for number in range(8)]
            await eventually(lambda: server.count("no more sessions") > 8)
            waiting.pop(0).cancel()
        assert [int(done.stdout) for done in await asyncio.gather(*waiting)] == list(range(1, 8))


async def test_a_gateway_without_sessions_says_so_and_still_forwards(make_sshd, echo):
    server = make_sshd("MaxSessions 0")
    async with tunnelkit.open(server.address, **server.settings) as tunnel:
        with pytest.raises(TargetError, match="MaxSessions"):
            await tunnel.remote("true")
        async with await tunnel.connect(echo.address) as stream:
            await stream.send(b"ping")
            assert await stream.receive() == b"ping"


def test_the_examples_in_the_docs_run(sshd, monkeypatch, capsys):
    for name, value in sshd.settings.items():
        monkeypatch.setenv(f"TUNNELKIT_{name.upper()}", value)
    for example in blocks("remote.md", "python"):
        exec(example.replace("jumpbox", sshd.address), {})
    assert capsys.readouterr().out == "0 b'a\\nb\\n'\nb'HELLO'\n0\n"
