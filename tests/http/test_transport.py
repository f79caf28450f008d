import asyncio

import httpx
import httpx2
import pytest

import tunnelkit
from tests.lab.target import deaf
from tests.lab.tls import Authority
from tests.lab.waiting import PATIENCE, eventually, free_port
from tests.lab.web import over_tls, read_request, reply
from tunnelkit.http import Transport


def client_for(tunnel, *target, **options):
    return httpx2.AsyncClient(transport=Transport(tunnel, *target, **options), timeout=PATIENCE)


async def mirror(reader, writer):
    while True:
        method, target, headers, body = await read_request(reader)
        writer.write(reply(f"{method} {headers['host']}{target} ".encode() + body))


def silent_once(seen):
    async def serve(reader, writer):
        seen.append(await read_request(reader))
        if len(seen) == 1:
            await reader.read()
        writer.write(reply(b"again"))

    return serve


async def test_requests_share_one_channel_and_ignore_proxy_variables(tunnel, make_target, echo, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"http://{echo.address}")
    target = make_target(mirror)
    async with client_for(tunnel) as client:
        for n in range(20):
            assert (await client.get(f"http://{target.address}/{n}")).text == f"GET {target.address}/{n} "
    assert (target.total, echo.total, tunnel.status().forwards) == (1, 0, [])
    await eventually(lambda: target.open == 0)


async def test_a_socket_takes_any_url_and_a_large_body(tunnel, make_target, home):
    body = bytes(range(256)) * 20_000
    async with client_for(tunnel, make_target(mirror, home / "s").address) as client:
        assert (await client.put("http://docker/x", content=body)).content == b"PUT docker/x " + body


async def test_max_connections_makes_requests_take_turns(tunnel, make_target):
    target = make_target(mirror)
    async with client_for(tunnel, max_connections=2) as client:
        replies = await asyncio.gather(*(client.get(f"http://{target.address}/{n}") for n in range(30)))
    assert [each.text.split("/")[1] for each in replies] == [f"{n} " for n in range(30)]
    assert target.total == 2


async def test_a_body_streams_and_a_cut_one_is_an_error(tunnel, link, make_target):
    async def unfinished(reader, writer):
        await read_request(reader)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\nfirst")  # with no length, only the error tells it from a whole body
        await reader.read()

    async with client_for(tunnel) as client, client.stream("GET", f"http://{make_target(unfinished).address}") as got:
        chunks = got.aiter_bytes()
        assert await anext(chunks) == b"first"
        link.cut()
        with pytest.raises(httpx2.ReadError) as caught:
            await anext(chunks)
    assert isinstance(caught.value.__cause__, tunnelkit.GatewayError)


async def test_an_upload_streams(tunnel, make_target):
    started = []

    async def serve(reader, writer):
        started.append(await reader.readuntil(b"first"))
        await reader.readuntil(b"second\r\n0\r\n\r\n")
        writer.write(reply(b"whole"))

    async def chunks():
        yield b"first"
        await eventually(lambda: started)
        yield b"second"

    async with client_for(tunnel) as client:
        assert (await client.post(f"http://{make_target(serve).address}", content=chunks())).text == "whole"


async def test_a_read_is_sent_again_after_a_lost_link(tunnel, link, make_target):
    seen = []
    target = make_target(silent_once(seen))
    async with client_for(tunnel) as client:
        getting = asyncio.create_task(client.get(f"http://{target.address}"))
        await eventually(lambda: seen)
        link.cut()
        assert (await getting).text == "again"


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
async def test_a_write_is_not_sent_again_and_its_outcome_is_unknown(tunnel, link, make_target, method):
    seen = []
    target = make_target(silent_once(seen))
    async with client_for(tunnel) as client:
        writing = asyncio.create_task(client.request(method, f"http://{target.address}", content=b"x"))
        await eventually(lambda: seen)
        link.cut()
        with pytest.raises(httpx2.ReadError, match="outcome is unknown") as caught:
            await writing
    assert "open it again" not in str(caught.value)
    assert len(seen) == 1


async def test_a_write_after_an_outage_does_not_use_the_dead_connection(tunnel, link, make_target):
    url = f"http://{make_target(mirror).address}"
    async with client_for(tunnel) as client:
        await client.get(url)
        link.cut()
        await eventually(lambda: tunnel.status().reconnects)
        assert (await client.post(url, content=b"x")).text.endswith("x")


async def test_a_server_that_keeps_hanging_up_is_given_up_on(tunnel, make_target):
    target = make_target(lambda reader, writer: read_request(reader))
    async with client_for(tunnel) as client:
        with pytest.raises(httpx2.RemoteProtocolError):
            await client.get(f"http://{target.address}")
    assert target.total == 3


async def test_a_refused_write_is_known_not_to_have_happened(tunnel):
    async with client_for(tunnel) as client:
        with pytest.raises(httpx2.ConnectError, match="refused") as caught:
            await client.post(f"http://127.0.0.1:{free_port()}")
    assert isinstance(caught.value.__cause__, tunnelkit.TargetError)
    assert "unknown" not in str(caught.value)


async def test_timeouts_and_cancellation_release_the_channel(tunnel, make_target):
    target = make_target(deaf)
    async with client_for(tunnel) as client:
        with pytest.raises(httpx2.ReadTimeout, match=r"after 0\.05 s.*outcome is unknown"):
            await client.post(f"http://{target.address}", timeout=httpx2.Timeout(PATIENCE, read=0.05))
        waiting = asyncio.create_task(client.get(f"http://{target.address}"))
        await eventually(lambda: target.total == 2 and tunnel.status().connections == 1)
        waiting.cancel()
        await asyncio.wait([waiting])
        assert tunnel.status().connections == 0


@pytest.mark.parametrize("ending", ["body fails", "cancelled", "answered"])
async def test_the_server_gets_an_eof_only_after_a_request_that_was_not_given_up(sshd, make_target, ending):
    seen = []

    async def serve(reader, writer):
        seen.append(await reader.readuntil(b"first"))
        if ending == "answered":
            writer.write(reply(b""))
        try:
            await reader.read()
            seen.append("eof")
        except ConnectionResetError:
            seen.append("reset")

    async def chunks():
        yield b"first"
        await eventually(lambda: seen)
        if ending == "body fails":
            raise OSError("The disk has gone.")
        if ending == "cancelled":
            posting.cancel()
            await asyncio.Event().wait()

    async with tunnelkit.open(sshd.address, resume=True, **sshd.settings) as tunnel:
        async with client_for(tunnel) as client:
            posting = asyncio.create_task(client.post(f"http://{make_target(serve).address}", content=chunks()))
            await asyncio.gather(posting, return_exceptions=True)
        await eventually(lambda: len(seen) == 2)
    assert seen[1] == ("eof" if ending == "answered" else "reset")


async def test_an_upload_that_timed_out_is_no_error_when_the_tunnel_closes(sshd, make_target):
    async with tunnelkit.open(sshd.address, drain=0.2, **sshd.settings) as tunnel, client_for(tunnel) as client:
        with pytest.raises(httpx2.WriteTimeout):
            timeout = httpx2.Timeout(PATIENCE, write=0.3)
            await client.post(f"http://{make_target(deaf).address}", content=bytes(64 << 20), timeout=timeout)
    assert tunnel.status().state == "closed"


async def test_an_idle_connection_on_a_dead_link_is_no_error_when_the_tunnel_closes(sshd, link, make_target):
    async def answer(reader, writer):
        await read_request(reader)
        # A reply that comes sooner than a round trip may have crossed the request, and so proves nothing.
        await asyncio.sleep(tunnel.status().links[0].round_trip_ms / 1000)
        writer.write(reply(b""))
        await reader.read()

    async with tunnelkit.open(link.address, drain=0.2, **sshd.settings) as tunnel, client_for(tunnel) as client:
        await client.post(f"http://{make_target(answer).address}", content=b"x")
        link.freeze()
    assert tunnel.status().state == "closed"


async def test_the_last_write_after_an_upgrade_is_delivered(sshd, make_target):
    received = []

    async def serve(reader, writer):
        await read_request(reader)
        writer.write(b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: raw\r\n\r\n")
        received.append(await reader.read())

    async with tunnelkit.open(sshd.address, resume=True, **sshd.settings) as tunnel, client_for(tunnel) as client:
        headers = {"Connection": "upgrade", "Upgrade": "raw"}
        async with client.stream("GET", f"http://{make_target(serve).address}", headers=headers) as upgraded:
            await upgraded.extensions["network_stream"].write(b"goodbye")
        await eventually(lambda: received)
    assert received == [b"goodbye"]


async def test_a_redirect_is_not_followed(tunnel, make_target, echo):
    async def moved(reader, writer):
        await read_request(reader)
        writer.write(reply(b"", 302, f"Location: http://{echo.address}/\r\n".encode()))

    async with client_for(tunnel) as client:
        assert (await client.get(f"http://{make_target(moved).address}")).status_code == 302
    assert echo.total == 0


async def test_tls_checks_the_authority_the_name_and_the_client(tunnel, make_target, tmp_path):
    authority = Authority(tmp_path / "ours")
    stranger = Authority(tmp_path / "theirs")
    target = make_target(over_tls(mirror, authority.server_context("web.internal")))
    cert_file, key_file = authority.issue("client")
    good = {"ca_file": authority.file, "cert_file": cert_file, "key_file": key_file}

    async def get(host, **options):
        async with client_for(tunnel, target.address, **good | options) as client:
            return [(await client.get(f"https://{host}/")).text for _ in range(2)][1]

    assert await get("web.internal") == "GET web.internal/ "
    assert target.total == 1
    assert await get("other", server_name="web.internal") == await get("other", ca_file=None, verify=False)
    with pytest.raises(httpx2.ConnectError, match="TLS failed: Hostname mismatch"):
        await get("other")
    with pytest.raises(httpx2.ConnectError, match="TLS failed"):
        await get("web.internal", ca_file=stranger.file)
    with pytest.raises(httpx2.TransportError):
        await get("web.internal", cert_file=None, key_file=None)


async def test_unusable_tls_files_are_named(tunnel, tmp_path):
    cert_file, key_file = Authority(tmp_path).issue("client", passphrase=b"secret")
    for options, message in [
        ({"ca_file": tmp_path / "none.pem"}, r"none\.pem.* is missing"),
        ({"ca_file": key_file}, r"client\.key.* as a CA"),
        ({"key_file": key_file}, "without its certificate"),
        ({"cert_file": cert_file, "key_file": key_file}, "must not be encrypted"),
    ]:
        with pytest.raises(tunnelkit.SettingsError, match=message):
            Transport(tunnel, **options)


def test_a_blocking_tunnel_is_refused_with_the_fix(sshd):
    with tunnelkit.open(sshd.address, **sshd.settings) as tunnel:
        with pytest.raises(tunnelkit.SettingsError, match=r"asyncio\.run"):
            Transport(tunnel)


async def test_a_client_that_cannot_use_it_is_told_so_before_anything_is_sent(tunnel, echo):
    url = f"http://{echo.address}/"
    with pytest.raises(tunnelkit.SettingsError, match=r"only with httpx2\.AsyncClient"):
        async with httpx.AsyncClient(transport=Transport(tunnel)) as client:
            await client.post(url, content=b"x")
    for library in (httpx, httpx2):
        with pytest.raises(tunnelkit.SettingsError, match="blocking client"):
            library.Client(transport=Transport(tunnel)).get(url)
        with pytest.raises(tunnelkit.SettingsError, match="blocking"), library.Client(transport=Transport(tunnel)):
            pass
    assert tunnel.status().connections_total == 0
