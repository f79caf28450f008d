"""Coverage-guided fuzzing of the parsers that read what others send. Needs `pip install atheris`.

    python -m tests.fuzz.wire_parsers health|socks|proxy|exchange|unit [libFuzzer flags, such as -max_total_time=120]

Each check takes any bytes, and fails only on a fault. The ordinary tests run them too, on hypothesis's input.
"""

import asyncio
import contextlib
import io
import sys
import tempfile
from pathlib import Path


def check_health(data):
    """No answer only while there is room for more; else one well-formed response, which later bytes do not change."""
    from tunnelkit.health import server as health

    response = health.respond(data, list)
    if response is None:
        assert len(data) < health.MAX_REQUEST
        return
    head, _, body = response.partition(b"\r\n\r\n")
    assert head[:12] in [b"HTTP/1.1 %d" % code for code in (200, 400, 404, 405, 431, 501)]
    assert b"Content-Length: %d\r\n" % len(body) in head or (data.startswith(b"HEAD ") and not body)
    assert health.respond(data + b"more\r\n\r\n", list) == response


def exact_reader(data):
    """A stream of `data`, and a `read` of it that gives all that is asked for or raises EOFError."""
    stream = io.BytesIO(data)

    async def read(size):
        if len(chunk := stream.read(size)) < size:
            raise EOFError
        return chunk

    return stream, read


def check_socks(data):
    from tunnelkit.forward import socks

    stream, read = exact_reader(data)

    async def write(reply):
        assert reply == b"\x05\x00"

    try:
        socks.read_request(read, write).send(None)
    except StopIteration as done:
        target = done.value.target
        assert 0 < target.port < 65536 and not target.path
        assert 0 < len(target.host) < 256 and target.host.isascii() and target.host.isprintable(), target
        assert " " not in target.host, target
    except socks.BadRequest as problem:
        assert len(problem.reply) <= 10
    except EOFError:
        pass
    assert stream.tell() <= 519


def parse_proxy_request(data):
    """The request, and what was left unread. Raises BadRequest or EOFError."""
    from tunnelkit.forward import http_proxy

    stream, read = exact_reader(data)

    try:
        http_proxy.read_request(read).send(None)
    except StopIteration as done:
        return done.value, stream.read()
    finally:
        assert stream.tell() <= 64 * 1024


def check_proxy(data):
    from tunnelkit.forward.handshake import BadRequest
    from tunnelkit.model.addresses import is_host

    try:
        target = parse_proxy_request(data)[0].target
        assert is_host(target.host) and 0 < target.port < 65536
    except BadRequest as problem:
        assert problem.reply[:12] in (b"HTTP/1.1 400", b"HTTP/1.1 431", b"HTTP/1.1 501")
    except EOFError:
        pass


class _Target:
    """An upstream that keeps what is written to it."""

    accepts_data = True
    counters = None
    eof = closed = cut = was_reset = False

    def __init__(self):
        self.backlog, self.written = [], b""

    def take(self):
        return self.backlog.pop(0)

    def write(self, data):
        self.written += data

    def discard(self, flush=False):
        self.closed = True


def check_exchange(data):
    """The rest of a request, a NUL, and the target's answer. The target gets one request, and the exchange ends."""
    import h11

    from tunnelkit.forward.handshake import BadRequest

    async def run():
        exchange = request.adapt(target)
        if body and exchange.accepts_data:
            exchange.write(body)
        target.backlog += [answer] if answer else []
        target.eof = True
        target.on_change()
        while exchange.backlog:
            exchange.take()
        assert exchange.eof or (exchange.closed and target.closed)

    sent, _, answer = data.partition(b"\0")
    target = _Target()
    with contextlib.suppress(BadRequest, EOFError):
        request, body = parse_proxy_request(b"PUT http://a/ HTTP/1.1\r\n" + sent)
        asyncio.run(run())
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(target.written)
        while parser.next_event() not in (h11.NEED_DATA, h11.PAUSED):
            pass
        has_switched = b" 101" in answer and b"upgrade" in sent.lower()
        assert parser.their_state is h11.SEND_BODY or has_switched or parser.trailing_data[0] == b""


def check_unit(data):
    """What is accepted survives being stored as text and read again, as fleet does."""
    from tunnelkit.errors import SettingsError
    from tunnelkit.fleet.unit_file import parse_unit, unit_text

    options = None
    with contextlib.suppress(SettingsError):
        options = parse_unit(data.decode(errors="surrogateescape"))
    assert options is None or parse_unit(unit_text(options)) == options


PARSERS = {
    "health": (
        check_health,
        b"GET /readyz?x=1 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
        b"HEAD /healthz HTTP/1.0\nA: b\n c\n\n",
        b"POST /status HTTP/1.1\r\nHost: a\r\nContent-Length: 1, 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"GET /status HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nUpgrade: " + b"x" * 8100 + b"\r\n\r\n",
    ),
    "socks": (
        check_socks,
        b"\x05\x01\x00\x05\x01\x00\x01\x7f\x00\x00\x01\x00\x50",
        b"\x05\x02\x02\x00\x05\x01\x00\x03\x02db\x00\x50",
        b"\x05\x01\x00\x05\x01\x00\x03\x09fe80::1%a\x00\x50",
        b"\x05\x01\x00\x05\x01\x00\x04" + bytes(15) + b"\x01\x00\x50",
    ),
    "proxy": (
        check_proxy,
        b"CONNECT [::1]:443 HTTP/1.1\r\nHost: a\r\n\r\n",
        b"POST http://me@db:80/a?b#c HTTP/1.0\nConnection: a, te\nContent-Length: 1\nTransfer-Encoding: chunked\n\n",
    ),
    "exchange": (
        check_exchange,
        b"Content-Length: 2\r\n\r\nhiGET\0HTTP/1.1 100 -\r\n\r\nHTTP/1.0 200 OK\r\n\r\nbody",
        b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: b\r\n\r\n\0HTTP/1.1 204 -\r\nTransfer-Encoding: chunked\r\n\r\n",
    ),
    "unit": (
        check_unit,
        b"# note \\\nmore\n[Unit]\nA=b\n\n[Service]\r\nExec = a \\\n  b \\\n\n; c\n[Unit]\nB=\n",
        b"\xef\xbb\xbf[A]\nB=" + b"x" * 2040 + b"\xc2\xa0\xe2\x80\xa8\n",
    ),
}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in PARSERS:
        sys.exit(__doc__)
    import atheris

    check, *seeds = PARSERS[sys.argv[1]]
    with atheris.instrument_imports(include=["tunnelkit", "h11"]):
        check(seeds[0])  # it imports its parser
    corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{sys.argv[1]}-"))  # kept, with any failing input: libFuzzer names it
    for number, seed in enumerate(seeds):
        (corpus / f"seed{number}").write_bytes(seed)
    atheris.Setup([sys.argv[0], f"-artifact_prefix={corpus}/", "-timeout=10", *sys.argv[2:], str(corpus)], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
