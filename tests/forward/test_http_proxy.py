"""The HTTP side of a `-D` port."""

import asyncio
import hashlib
import http.client
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tunnelkit
from tests.fuzz.wire_parsers import check_exchange, check_proxy, parse_proxy_request
from tests.lab import target
from tests.lab.programs import need
from tests.lab.target import dial, read_all, web
from tests.lab.waiting import free_port, until
from tests.lab.web import read_request, reply
from tunnelkit import TargetError
from tunnelkit.forward.handshake import BadRequest
from tunnelkit.model.addresses import Endpoint


@pytest.fixture
def proxy(sshd, link):
    with tunnelkit.open(link.address, socks=0, hold=0.1, **sshd.settings) as tunnel:
        yield tunnel


def ask(proxy, data):
    with dial(proxy.address) as sock:
        sock.sendall(data)
        return read_all(sock)


def get(address, more=b""):
    return b"GET http://%b/a?b HTTP/1.1\r\nHost: other\r\n%b\r\n" % (address.encode(), more)


def test_connect_keeps_early_bytes_and_half_close(proxy, echo):
    with dial(proxy.address) as sock:
        sock.sendall(b"CONNECT localhost:%d HTTP/1.1\r\n\r\nearly" % echo.port)
        sock.shutdown(socket.SHUT_WR)
        assert read_all(sock) == b"HTTP/1.1 200 Connection established\r\n\r\nearly"


def test_a_request_never_goes_to_an_earlier_requests_host(proxy, make_target):
    seen = []

    async def keeps_alive(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(reply(b"first", headers=b"Connection: keep-alive\r\n"))
        seen.append(await reader.read())

    first, second = make_target(keeps_alive), make_target(web)
    private = b"Proxy-Authorization: Basic eA==\r\nConnection: keep-alive, X-Hop\r\nX-Hop: 1\r\nX-Kept: 1\r\n"
    answer = ask(proxy, get(first.address, private) + get(second.address))
    assert answer == b"HTTP/1.1 200 -\r\nContent-Length: 5\r\nConnection: close\r\n\r\nfirst"
    until(lambda: len(seen) == 2)
    assert seen == [
        b"GET /a?b HTTP/1.1\r\nHost: %b\r\nX-Kept: 1\r\nConnection: close\r\n\r\n" % first.address.encode(),
        b"",
    ]

    curl = [need("curl"), "-sS", "--noproxy", "", "-x", f"http://{proxy.address}"]
    urls = [f"http://{each.address}/" for each in (first, second)]
    assert subprocess.run([*curl, *urls], capture_output=True, timeout=30).stdout == b"firsthello"
    until(lambda: not proxy.status().connections)
    assert proxy.status().errors == {}


def test_large_bodies_pass_both_ways(proxy, make_target):
    async def mirror(reader, writer):
        *_, body = await read_request(reader)
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)  # Only its EOF ends this one.

    body = hashlib.shake_128().digest(8 << 20)
    client = http.client.HTTPConnection(proxy.host, proxy.port, timeout=30)
    client.request("PUT", f"http://{make_target(mirror).address}/", body)
    assert client.getresponse().read() == body


@pytest.mark.parametrize("server_half_closes", [False, True])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_is_delivered_whole_though_the_server_answers_first(proxy, make_target, is_chunked, server_half_closes):
    body = hashlib.shake_128().digest(4 << 20)
    received = []

    async def answer_first(reader, writer):
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(head := await reader.readuntil(b"\r\n\r\n"))
        assert b"close" not in head  # Node's server would take that as leave to ignore the body.
        writer.write(reply(b"early"))
        if server_half_closes:
            writer.write_eof()
        parser.receive_data(await reader.read())
        received.append(b"".join(getattr(event, "data", b"") for event in iter(parser.next_event, h11.EndOfMessage())))

    framing = b"Transfer-Encoding: chunked\r\n" if is_chunked else b"Content-Length: %d\r\n" % len(body)
    with dial(proxy.address) as sock:
        sock.sendall(get(make_target(answer_first).address, framing).replace(b"GET", b"POST"))
        assert sock.recv(1000).endswith(b"early")
        sock.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body)
        assert read_all(sock) == b""
    assert until(lambda: received) == [body]
    until(lambda: not proxy.status().connections)
    assert proxy.status().errors == {}


@pytest.mark.parametrize("early", [b"", b"early"])
@pytest.mark.parametrize("content", [b"", b"body"])
def test_an_upgrade_leaves_a_plain_stream(proxy, make_target, early, content):
    seen = []
    agreement = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nhello"

    async def upgrade(reader, writer):
        seen.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(agreement)
        await target.echo(reader, writer)

    offer = b"Upgrade: websocket\r\nX-Offer: 1\r\nContent-Length: %d\r\n" % len(content)
    hop = b"Connection: keep-alive, Upgrade, X-Offer\r\nProxy-Authorization: Basic eA==\r\n"
    data = hashlib.shake_128().digest(4 << 20)
    with dial(proxy.address) as sock, ThreadPoolExecutor() as pool:
        sock.sendall(get(make_target(upgrade).address, offer + hop) + content + early)
        assert sock.recv(1, socket.MSG_PEEK)
        answer = pool.submit(read_all, sock)
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        assert answer.result() == agreement + content + early + data
    assert seen[0].endswith(offer + b"Connection: Upgrade, x-offer\r\n\r\n")


def test_after_an_upgrade_that_is_declined_nothing_more_reaches_the_server(proxy, make_target):
    seen = []

    async def decline(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply(b"no"))
        seen.append(await reader.read())

    offer = b"Upgrade: websocket\r\nConnection: Upgrade\r\n"
    assert ask(proxy, get(make_target(decline).address, offer) + get("other:80")).endswith(b"close\r\n\r\nno")
    assert until(lambda: seen) == [b""]


def test_a_chunked_upload_waits_for_100_continue(proxy, make_target):
    async def accept(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        writer.write(reply(await reader.readuntil(b"0\r\n\r\n")))

    with dial(proxy.address) as sock:
        framing = b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n"
        sock.sendall(get(make_target(accept).address, framing).replace(b"GET", b"PUT"))
        assert sock.recv(100).startswith(b"HTTP/1.1 100 ")
        sock.sendall(b"2\r\nhi\r\n0\r\n\r\nGET http://other/ HTTP/1.1\r\n\r\n")
        assert read_all(sock).endswith(b"\r\n\r\n2\r\nhi\r\n0\r\n\r\n")


@pytest.mark.parametrize("cut_by", ["the link", "the target"])
def test_a_response_that_is_cut_is_a_reset(proxy, link, make_target, cut_by):
    async def begin(reader, writer):
        await read_request(reader)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nsome")
        if cut_by == "the link":
            await asyncio.Event().wait()

    with dial(proxy.address) as sock, pytest.raises(ConnectionResetError):
        sock.sendall(get(make_target(begin).address))
        assert sock.recv(100).startswith(b"HTTP/1.1 200")
        if cut_by == "the link":
            link.take_down()
        read_all(sock)


def test_each_failure_has_a_status_and_its_cause(proxy, link, echo):
    closed = f"127.0.0.1:{free_port()}"
    upload = get(closed, b"Content-Length: 1000000\r\n") + bytes(1_000_000)
    cases = [
        (b"CONNECT %b HTTP/1.1\r\n\r\n" % closed.encode(), 502, "refused the connection"),
        (upload, 502, "refused the connection"),
        (get(echo.address), 502, "no valid HTTP response"),
        (b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", 400, "this is a proxy"),
        (b"GET https://a/ HTTP/1.1\r\nHost: a\r\n\r\n", 400, "CONNECT"),
        (b"CONNECT a HTTP/1.1\r\n\r\n", 400, "invalid name or port"),
        (b"\x16\x03\x01", 400, "neither SOCKS nor HTTP"),
        (get(closed, b"X: " + b"x" * 70_000), 431, "longer than"),
    ]
    for request, status, cause in cases:
        head, _, body = ask(proxy, request).decode().partition("\r\n\r\n")
        assert head.startswith(f"HTTP/1.1 {status} ") and cause in head.splitlines()[0] and cause in body
    link.take_down()
    until(lambda: proxy.status().state == "reconnecting")
    assert ask(proxy, get(closed)).startswith(b"HTTP/1.1 502 Bad Gateway: The link stayed down")


def test_a_target_that_times_out_is_a_504():
    request, _ = parse_proxy_request(get("db:80"))
    assert request.refusal(TargetError("It timed\r\nout.", "timeout")).startswith(
        b"HTTP/1.1 504 Gateway Timeout: It timed  out.\r\n"
    )


@given(st.sampled_from(["db", "a-b.internal", "10.0.0.5", "::1"]), st.integers(1, 65535), st.binary(max_size=20))
def test_a_head_is_read_exactly(host, port, early):
    target = Endpoint(host, port)
    for line in (f"CONNECT {target}", f"GET http://{target}", f"POST HTTP://me:pw@{target}?a@b"):
        request, rest = parse_proxy_request(f"{line} HTTP/1.0\r\n\r\n".encode() + early)
        assert (request.target, rest) == (target, early)


def test_a_refusal_does_not_quote_the_request():
    with pytest.raises(BadRequest) as caught:
        parse_proxy_request(b"GET http://a/ HTTP/1.1\r\nAuthorization hunter2\r\n\r\n")
    assert "hunter2" not in f"{caught.value} {caught.value.reply}"


PIECES = st.sampled_from(
    [
        *(b"\r\n", b"\n", b"\r\n\r\n", b" HTTP/1.1\r\n", b"a:80", b"[::1]", b"/", b"@", b":", b"Host: a\r\n"),
        *(b"Content-Length: 2\r\n", b"Transfer-Encoding: chunked\r\n", b"Connection: content-length\r\n", b"0\r\n"),
        *(b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 101 -\r\n", b"HTTP/1.1 100 -\r\n\r\n", b"Upgrade: a\r\n", b"2\r\nhi\r\n"),
    ]
)
NOISE = st.lists(PIECES | st.binary(max_size=4), max_size=10).map(b"".join)


@given(st.sampled_from([b"", b"CONNECT ", b"GET http://", b"PUT http://a HTTP/1.1\r\n"]), NOISE)
def test_any_bytes_give_a_sound_target_or_a_refusal(start, rest):
    check_proxy(start + rest + b"\r\n\r\n")


@given(NOISE, NOISE)
def test_any_exchange_ends_having_sent_one_request(request, response):
    check_exchange(request + b"\r\n\0" + response)
